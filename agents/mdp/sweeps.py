"""Native passes over an MDP's table. A pass reports the least and the greatest change that it made to a value."""

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from dubio.native.jit import inner, native

# Rows are mostly too short for vector code, which the freedom to reorder sums would invite.
loop = partial(native, _nrt=False, fastmath={"contract"})
_ONE = np.uint64(1)
_signed: Any = np.int64
LONG_ROW = 16
_SLOW = 0.85  # the share of an error that a sweep leaves
_AHEAD = np.uint64(12)  # rows


@inner
def _long_dot(targets: Any, chances: Any, values: Any) -> float:
    total = 0.0
    if len(chances) == len(values):
        for state in range(len(values)):
            total += chances[state] * values[state]
    else:
        for entry in range(len(chances)):
            total += chances[entry] * values[targets[entry]]
    return total


@numba.njit(inline="always")
def row_mean(targets: Any, chances: Any, first: Any, last: Any, values: Any) -> float:
    entry, last, total = np.uint64(first), np.uint64(last), 0.0
    if last - entry >= LONG_ROW:
        total = _long_dot(targets[entry:last], chances[entry:last], values)
    else:
        while entry + _ONE < last:
            total += chances[entry] * values[targets[entry]] + chances[entry + _ONE] * values[targets[entry + _ONE]]
            entry += _ONE + _ONE
        if entry < last:
            total += chances[entry] * values[targets[entry]]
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


@loop
def bellman(table: Any, discount: float, values: Any, out: Any, policy: Any, margin: float) -> tuple[float, float, int]:
    """`out = max_a (r + discount P values)`. An action replaces the policy's only if it is better by `margin`."""
    starts, targets, chances, rewards = table
    low, high, changed, actions = np.inf, -np.inf, 0, rewards.shape[1]
    for state in range(len(values)):
        best, choice, held = -np.inf, 0, -np.inf
        for action in range(actions):
            row = np.uint64(state * actions + action)
            mean = row_mean(targets, chances, starts[row], starts[row + _ONE], values)
            worth = rewards[state, action] + discount * mean
            held = worth if action == policy[state] else held
            choice = action if worth > best else choice
            best = max(best, worth)
        if best > held + margin:
            policy[state], changed = choice, changed + 1
        out[state], low, high = best, min(low, best - values[state]), max(high, best - values[state])
    return low, high, changed


@loop
def screened_bellman(
    table: Any, chain: Any, discount: float, values: Any, out: Any, policy: Any, ceilings: Any, rise: float, part: Any
) -> tuple[float, float, int, int]:
    """`bellman` with action elimination: no action is worth more than its ceiling plus `rise`, so most are skipped.

    `chain` holds the policy's rows, before and after. `part` is a range of states and some room. It also gives the
    number of entries that it read.
    """
    starts, targets, chances, rewards = table
    firsts, lasts, own_targets, own_chances, own_rewards, held = chain
    (start, stop, states, rivals, means), actions = part, rewards.shape[1]
    low, high, changed, work, block = np.inf, -np.inf, 0, 0, len(states) // actions
    # A block at a time, in steps, so that no branch waits for a value that is still on its way from memory.
    for begin in range(start, stop, block):
        count, here = np.uint64(0), range(np.uint64(begin), np.uint64(min(begin + block, stop)))
        for state in here:
            mean = row_mean(own_targets, own_chances, firsts[state], lasts[state], values)
            out[state] = own_rewards[state] + discount * mean
        for state in here:
            ceilings[state, held[state]] = -np.inf
            floor = out[state] - rise
            for action in range(actions):
                if actions < LONG_ROW or ceilings[state, action] > floor:  # among few, a branch is mostly mispredicted
                    states[count], rivals[count] = state, action
                    count += np.uint64(ceilings[state, action] > floor)
            ceilings[state, held[state]] = floor
        for rival in range(count):
            if rival + _AHEAD < count:
                coming = np.uint64(starts[states[rival + _AHEAD] * np.uint64(actions) + rivals[rival + _AHEAD]])
                _prefetch(targets, coming)
                _prefetch(chances, coming)
                _prefetch(chances, coming + np.uint64(7))
            row = states[rival] * np.uint64(actions) + rivals[rival]
            first, last = starts[row], starts[row + _ONE]
            means[rival], work = row_mean(targets, chances, first, last, values), work + _signed(last - first)
        for rival in range(count):
            state, action = states[rival], rivals[rival]
            worth, best = rewards[state, action] + discount * means[rival], out[state]
            ceilings[state, action], out[state] = worth - rise, max(best, worth)
            policy[state] += (np.int64(action) - policy[state]) * (worth > best)
        for state in here:
            low, high = min(low, out[state] - values[state]), max(high, out[state] - values[state])
        changed += follow(table, policy, chain, begin, min(begin + block, stop))
    return low, high, changed, work


@loop
def gauss_seidel(table: Any, values: Any, policy: Any, margin: float, backwards: bool) -> tuple[float, int]:
    """Backs up each state in place, undiscounted. Gives the largest change, and the number of actions replaced."""
    starts, targets, chances, rewards = table
    largest, changed, actions = 0.0, 0, rewards.shape[1]
    for position in range(len(values)):
        state = np.uint64(len(values) - 1 - position if backwards else position)
        best, choice, held, current = -np.inf, 0, -np.inf, policy[state]
        for action in range(actions):
            row = state * np.uint64(actions) + np.uint64(action)
            worth = rewards[state, action] + row_mean(targets, chances, starts[row], starts[row + _ONE], values)
            held = worth if action == current else held
            choice = action if worth > best else choice
            best = max(best, worth)
        better = best > held + margin
        policy[state], changed, held = choice if better else current, changed + better, best if better else held
        largest = max(largest, abs(held - values[state]))
        values[state] = held
    return largest, changed


@loop
def follow(table: Any, policy: Any, chain: Any, start: int, stop: int) -> int:
    """Gives a chain the policy's rows, where it has others, and counts those. It copies them if it has its own room."""
    starts, targets, chances, rewards = table
    firsts, lasts, own_targets, own_chances, own_rewards, held = chain
    changed, shared = 0, own_chances.ctypes.data == chances.ctypes.data
    for state in range(np.uint64(start), np.uint64(stop)):
        if held[state] != policy[state]:
            row = np.uint64(np.int64(state) * rewards.shape[1] + policy[state])
            held[state], own_rewards[state], changed = policy[state], rewards[state, policy[state]], changed + 1
            entry, last, place = np.uint64(starts[row]), np.uint64(starts[row + _ONE]), np.uint64(firsts[state])
            if shared:
                firsts[state], lasts[state] = entry, last
                continue
            while entry < last:
                own_targets[place], own_chances[place] = targets[entry], chances[entry]
                entry, place = entry + _ONE, place + _ONE
            lasts[state] = place
    return changed


@loop
def longest_rows(table: Any, edges: Any) -> int:
    """Fills `edges` with the running total of each state's longest row. Gives the longest of all."""
    starts, actions, overall = table[0], table[3].shape[1], 0
    for state in range(len(edges) - 1):
        longest = 0
        for row in range(np.uint64(state * actions), np.uint64((state + 1) * actions)):
            longest = max(longest, _signed(starts[row + _ONE] - starts[row]))
        edges[state + 1], overall = edges[state] + longest, max(overall, longest)
    return overall


@loop
def relative_sweeps(
    chain: Any, discount: float, values: Any, spare: Any, gain: float, feedback: float, goal: float, sweeps: int
) -> tuple[float, int]:
    """Sweeps `values = r - gain + discount P values` until the changes span at most `goal`, or shrink too slowly.

    The slowest error is one that all states share. It does not matter to the policy or to the bounds, so `gain` follows
    the mean change to hold it still. If `spare` is `values`, sweeps are in place. Gives the span and the count.
    """
    firsts, lasts, targets, chances, rewards, _ = chain
    old, new, span, allowed, done = values, spare, np.inf, np.inf, 0
    while done < sweeps and goal < span <= allowed:
        low, high, total = 0.0, 0.0, 0.0
        for state in range(len(old)):
            value = rewards[state] - gain + discount * row_mean(targets, chances, firsts[state], lasts[state], old)
            change = value - old[state]
            new[state], low, high, total = value, min(low, change), max(high, change), total + change
        old, new, span, done, gain = new, old, high - low, done + 1, gain + feedback * total / len(old)
        allowed = _SLOW * min(allowed, 2 * span)
    if old.ctypes.data != values.ctypes.data:
        for state in range(len(old)):
            values[state] = old[state]
    return span, done


@loop
def chain_gauss_seidel(chain: Any, values: Any, goal: float, sweeps: int) -> tuple[float, float, int]:
    """Sweeps `values = r + P values` in place. Gives the first and the last largest change, and the count."""
    firsts, lasts, targets, chances, rewards, _ = chain
    first, largest, done = np.inf, np.inf, 0
    while done < sweeps and largest > goal:
        largest = 0.0
        for state in range(len(values)):
            value = rewards[state] + row_mean(targets, chances, firsts[state], lasts[state], values)
            largest = max(largest, abs(value - values[state]))
            values[state] = value
        first, done = first if done else largest, done + 1
    return first, largest, done


@loop
def rise_between(old: Any, new: Any) -> tuple[float, float]:
    """The most that any value rose, and the largest size of a new one. `old` then takes the new values."""
    rise, size = -np.inf, 0.0
    for state in range(len(old)):
        rise, size, old[state] = max(rise, new[state] - old[state]), max(size, abs(new[state])), new[state]
    return rise, size


@loop
def largest_residual(chain: Any, discount: float, values: Any) -> float:
    firsts, lasts, targets, chances, rewards, _ = chain
    largest = 0.0
    for state in range(len(values)):
        mean = row_mean(targets, chances, firsts[state], lasts[state], values)
        largest = max(largest, abs(rewards[state] + discount * mean - values[state]))
    return largest
