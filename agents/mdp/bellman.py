"""Native Bellman backups and sweeps over an MDP's table."""

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from dubio.native.jit import copy, inner, native

# Rows are mostly too short for vector code, which the freedom to reorder sums would invite.
scalar_loop = partial(native, _nrt=False, fastmath={"contract"})
_ONE = np.uint64(1)
_signed: Any = np.int64
LONG_ROW = 16
_SLOW_CONTRACTION = 0.85  # the share of an error that a sweep leaves
_AHEAD = np.uint64(12)  # rows that are prefetched


@inner
def _long_dot(targets: Any, probs: Any, values: Any) -> float:
    total = 0.0
    if len(probs) == len(values):
        for state in range(len(values)):
            total += probs[state] * values[state]
    else:
        for entry in range(len(probs)):
            total += probs[entry] * values[targets[entry]]
    return total


@numba.njit(inline="always")
def expectation(targets: Any, probs: Any, first: Any, last: Any, values: Any) -> float:
    entry, last, total = np.uint64(first), np.uint64(last), 0.0
    if last - entry >= LONG_ROW:
        total = _long_dot(targets[entry:last], probs[entry:last], values)
    else:
        while entry + _ONE < last:
            total += probs[entry] * values[targets[entry]] + probs[entry + _ONE] * values[targets[entry + _ONE]]
            entry += _ONE + _ONE
        if entry < last:
            total += probs[entry] * values[targets[entry]]
    return total


@intrinsic
def _prefetch(_: Any, array: Any, position: Any) -> Any:
    """Asks for an element to be brought into the cache. It need not exist."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(hint, [builder.bitcast(element, pointer), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return numba.types.void(array, position), generate


@scalar_loop
def backup(table: Any, discount: float, values: Any, out: Any, policy: Any, margin: float) -> tuple[float, float, int]:
    """`out = max_a (r + discount P values)`. An action replaces the policy's only if it is better by `margin`."""
    indptr, targets, probs, rewards = table
    low, high, changed, actions = np.inf, -np.inf, 0, rewards.shape[1]
    for state in range(len(values)):
        best, choice, incumbent = -np.inf, 0, -np.inf
        for action in range(actions):
            row = np.uint64(state * actions + action)
            mean = expectation(targets, probs, indptr[row], indptr[row + _ONE], values)
            q = rewards[state, action] + discount * mean
            incumbent = q if action == policy[state] else incumbent
            choice = action if q > best else choice
            best = max(best, q)
        if best > incumbent + margin:
            policy[state], changed = choice, changed + 1
        out[state], low, high = best, min(low, best - values[state]), max(high, best - values[state])
    return low, high, changed


@scalar_loop
def backup_with_elimination(
    table: Any, chain: Any, discount: float, values: Any, out: Any, policy: Any, q_bounds: Any, drift: float, part: Any
) -> tuple[float, float, int, int]:
    """`backup` with action elimination: no Q value exceeds its entry in `q_bounds` plus `drift`, so most are skipped.

    `chain` holds the policy's rows, before and after. `part` is a range of states and a workspace. It also gives the
    number of entries that it read.
    """
    indptr, targets, probs, rewards = table
    row_starts, row_ends, policy_targets, policy_probs, policy_rewards, incumbent = chain
    (start, stop, states, candidates, means), actions = part, rewards.shape[1]
    low, high, changed, work, block = np.inf, -np.inf, 0, 0, len(states) // actions
    # A block at a time, in steps, so that no branch waits for a value that is still on its way from memory.
    for begin in range(start, stop, block):
        count, here = np.uint64(0), range(np.uint64(begin), np.uint64(min(begin + block, stop)))
        for state in here:
            mean = expectation(policy_targets, policy_probs, row_starts[state], row_ends[state], values)
            out[state] = policy_rewards[state] + discount * mean
        for state in here:
            q_bounds[state, incumbent[state]] = -np.inf
            floor = out[state] - drift
            for action in range(actions):
                if actions < LONG_ROW or q_bounds[state, action] > floor:  # among few, a branch is mostly mispredicted
                    states[count], candidates[count] = state, action
                    count += np.uint64(q_bounds[state, action] > floor)
            q_bounds[state, incumbent[state]] = floor
        for k in range(count):
            if k + _AHEAD < count:
                coming = np.uint64(indptr[states[k + _AHEAD] * np.uint64(actions) + candidates[k + _AHEAD]])
                _prefetch(targets, coming)
                _prefetch(probs, coming)
                _prefetch(probs, coming + np.uint64(7))
            row = states[k] * np.uint64(actions) + candidates[k]
            first, last = indptr[row], indptr[row + _ONE]
            means[k], work = expectation(targets, probs, first, last, values), work + _signed(last - first)
        for k in range(count):
            state, action = states[k], candidates[k]
            q, best = rewards[state, action] + discount * means[k], out[state]
            q_bounds[state, action], out[state] = q - drift, max(best, q)
            policy[state] += (np.int64(action) - policy[state]) * (q > best)
        for state in here:
            low, high = min(low, out[state] - values[state]), max(high, out[state] - values[state])
        changed += load_policy(table, policy, chain, begin, min(begin + block, stop))
    return low, high, changed, work


@scalar_loop
def gauss_seidel(table: Any, values: Any, policy: Any, margin: float, backwards: bool) -> tuple[float, int]:
    """Backs up each state in place, undiscounted. Gives the largest change, and the number of actions replaced."""
    indptr, targets, probs, rewards = table
    largest, changed, actions = 0.0, 0, rewards.shape[1]
    for position in range(len(values)):
        state = np.uint64(len(values) - 1 - position if backwards else position)
        best, choice, incumbent, current = -np.inf, 0, -np.inf, policy[state]
        for action in range(actions):
            row = state * np.uint64(actions) + np.uint64(action)
            q = rewards[state, action] + expectation(targets, probs, indptr[row], indptr[row + _ONE], values)
            incumbent = q if action == current else incumbent
            choice = action if q > best else choice
            best = max(best, q)
        better = best > incumbent + margin
        policy[state], changed = choice if better else current, changed + better
        incumbent = best if better else incumbent
        largest = max(largest, abs(incumbent - values[state]))
        values[state] = incumbent
    return largest, changed


@scalar_loop
def load_policy(table: Any, policy: Any, chain: Any, start: int, stop: int) -> int:
    """Points `chain` at the policy's rows, or copies them if it has its own arrays. Counts the rows that changed."""
    indptr, targets, probs, rewards = table
    row_starts, row_ends, policy_targets, policy_probs, policy_rewards, incumbent = chain
    changed, shared = 0, policy_probs.ctypes.data == probs.ctypes.data
    for state in range(np.uint64(start), np.uint64(stop)):
        if incumbent[state] != policy[state]:
            row = np.uint64(np.int64(state) * rewards.shape[1] + policy[state])
            incumbent[state], policy_rewards[state], changed = policy[state], rewards[state, policy[state]], changed + 1
            entry, last, place = np.uint64(indptr[row]), np.uint64(indptr[row + _ONE]), np.uint64(row_starts[state])
            if shared:
                row_starts[state], row_ends[state] = entry, last
                continue
            while entry < last:
                policy_targets[place], policy_probs[place] = targets[entry], probs[entry]
                entry, place = entry + _ONE, place + _ONE
            row_ends[state] = place
    return changed


@scalar_loop
def longest_rows(table: Any, edges: Any) -> int:
    """Fills `edges` with the running total of each state's longest row. Gives the longest of all."""
    indptr, actions, overall = table[0], table[3].shape[1], 0
    for state in range(len(edges) - 1):
        longest = 0
        for row in range(np.uint64(state * actions), np.uint64((state + 1) * actions)):
            longest = max(longest, _signed(indptr[row + _ONE] - indptr[row]))
        edges[state + 1], overall = edges[state] + longest, max(overall, longest)
    return overall


@scalar_loop
def relative_sweeps(
    chain: Any, discount: float, values: Any, spare: Any, gain: float, feedback: float, goal: float, max_sweeps: int
) -> tuple[float, int]:
    """Sweeps `values = r - gain + discount P values` until the changes span at most `goal`, or shrink too slowly.

    The slowest error is one that all states share. It does not matter to the policy or to the bounds, so `gain` tracks
    the mean change and cancels it, as in relative value iteration (White, 1963). If `spare` is `values`, sweeps are in
    place. Gives the span and the count.
    """
    row_starts, row_ends, targets, probs, rewards, _ = chain
    old, new, span, allowed, done = values, spare, np.inf, np.inf, 0
    while done < max_sweeps and goal < span <= allowed:
        low, high, total = 0.0, 0.0, 0.0
        for state in range(len(old)):
            mean = expectation(targets, probs, row_starts[state], row_ends[state], old)
            value = rewards[state] - gain + discount * mean
            change = value - old[state]
            new[state], low, high, total = value, min(low, change), max(high, change), total + change
        old, new, span, done, gain = new, old, high - low, done + 1, gain + feedback * total / len(old)
        allowed = _SLOW_CONTRACTION * min(allowed, 2 * span)
    if old.ctypes.data != values.ctypes.data:
        copy(old, values)
    return span, done


@scalar_loop
def chain_gauss_seidel(chain: Any, values: Any, goal: float, max_sweeps: int) -> tuple[float, float, int]:
    """Sweeps `values = r + P values` in place. Gives the first and the last largest change, and the count."""
    row_starts, row_ends, targets, probs, rewards, _ = chain
    first, largest, done = np.inf, np.inf, 0
    while done < max_sweeps and largest > goal:
        largest = 0.0
        for state in range(len(values)):
            value = rewards[state] + expectation(targets, probs, row_starts[state], row_ends[state], values)
            largest = max(largest, abs(value - values[state]))
            values[state] = value
        first, done = first if done else largest, done + 1
    return first, largest, done


@scalar_loop
def max_increase(old: Any, new: Any) -> tuple[float, float]:
    """The most that any value rose, and the largest size of a new one. `old` then takes the new values."""
    drift, size = -np.inf, 0.0
    for state in range(len(old)):
        drift, size, old[state] = max(drift, new[state] - old[state]), max(size, abs(new[state])), new[state]
    return drift, size
