"""Small MDPs, and plain NumPy answers for them."""

import itertools

import numpy as np


def forest():
    transitions = np.zeros((3, 2, 3))
    transitions[:, 0, 0], transitions[:, 1, 0] = 0.1, 1
    transitions[[0, 1, 2], 0, [1, 2, 2]] = 0.9
    return transitions, np.array([[0, 0], [0, 1], [4, 2]]), 0.9


def random_arrays(rng, states, actions, successors):
    transitions = np.zeros((states, actions, states))
    for row in transitions.reshape(-1, states):
        np.add.at(row, rng.integers(states, size=successors), rng.dirichlet(np.ones(successors)))
    return transitions, rng.normal(size=(states, actions))


def arrays_of(mdp):
    return mdp.transitions.toarray().reshape(mdp.states, mdp.actions, -1), mdp.rewards.numpy(), mdp.discount


def exact_values(transitions, rewards, discount, policy):
    at = np.arange(len(rewards)), np.asarray(policy)
    return np.linalg.solve(np.eye(len(rewards)) - discount * transitions[at], rewards[at])


def plain_policy_iteration(transitions, rewards, discount):
    policy, states = rewards.argmax(1), np.arange(len(rewards))
    while True:
        values = exact_values(transitions, rewards, discount, policy)
        worth = rewards + discount * transitions @ values
        better = worth.max(1) > worth[states, policy] + 1e-14 * abs(values).max()
        if not better.any():
            return values
        policy = np.where(better, worth.argmax(1), policy)


def all_policies(states, actions):
    return map(np.array, itertools.product(range(actions), repeat=states))
