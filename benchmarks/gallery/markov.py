"""Hidden Markov models, in the many ways that they are written."""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.ops.indexing import Vindex

from benchmarks.gallery.example import counts, example, flags, labels, positive, walk


def transitions(name, states):
    return pyro.sample(name, dist.Dirichlet(0.9 * torch.eye(states) + 0.5).to_event(1))


@example(lambda: (torch.randn(40),))
def markov_chain_of_sites(y):
    moves = transitions("moves", 3)
    means = pyro.sample("means", dist.Normal(torch.tensor([-1.0, 0.0, 1.0]), 1.0).to_event(1))
    state = 0
    for t, value in pyro.markov(enumerate(y)):
        state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]), infer={"enumerate": "parallel"})
        pyro.sample(f"y_{t}", dist.Normal(means[state], 0.7), obs=value)


@example(lambda: (flags(4, 14, 5), torch.tensor([14, 9, 12, 5])))
def masked_sequences(notes, lengths):
    moves = transitions("moves", 3)
    emissions = pyro.sample("emissions", dist.Beta(0.5, 0.9).expand([3, 5]).to_event(2))
    tones = pyro.plate("tones", 5, dim=-1)
    with pyro.plate("pieces", len(notes), dim=-2) as piece:
        state = 0
        for t in pyro.markov(range(lengths.max())):
            with poutine.mask(mask=(t < lengths[piece]).unsqueeze(-1)):
                state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]))
                with tones:
                    pyro.sample(f"notes_{t}", dist.Bernoulli(emissions[state.squeeze(-1)]), obs=notes[piece, t])


@example(lambda: (flags(12, 4),))
def factorial_chains(notes):
    first_moves, second_moves = transitions("first_moves", 2), transitions("second_moves", 3)
    emissions = pyro.sample("emissions", dist.Beta(1.0, 1.0).expand([2, 3, 4]).to_event(3))
    first = second = torch.tensor(0)
    for t in pyro.markov(range(len(notes))):
        first = pyro.sample(f"first_{t}", dist.Categorical(first_moves[first]))
        second = pyro.sample(f"second_{t}", dist.Categorical(second_moves[second]))
        pyro.sample(f"notes_{t}", dist.Bernoulli(Vindex(emissions)[first, second]).to_event(1), obs=notes[t])


@example(lambda: (counts(16),))
def second_order_chain(y):
    moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2, 2)).to_event(2))
    rates = pyro.sample("rates", dist.LogNormal(torch.tensor([0.0, 1.5]), 0.5).to_event(1))
    before, state = torch.tensor(0), torch.tensor(0)
    for t in pyro.markov(range(len(y)), history=2):
        before, state = state, pyro.sample(f"state_{t}", dist.Categorical(Vindex(moves)[before, state]))
        pyro.sample(f"y_{t}", dist.Poisson(rates[state]), obs=y[t])


@example(lambda: (walk(30),))
def switching_autoregression(y):
    moves = transitions("moves", 2)
    with pyro.plate("regimes", 2):
        slope = pyro.sample("slope", dist.Uniform(-1.0, 1.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
    state = pyro.sample("state_0", dist.Categorical(torch.tensor([0.5, 0.5])))
    for t in pyro.markov(range(1, len(y))):
        state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]))
        pyro.sample(f"y_{t}", dist.Normal(slope[state] * y[t - 1], noise[state]), obs=y[t])


@example(lambda: (labels(3, 20), labels(5, 20), labels(5, 50)))
def semi_supervised_forward_algorithm(tags, tagged_words, words):
    moves = transitions("moves", 3)
    emissions = pyro.sample("emissions", dist.Dirichlet(torch.ones(3, 5)).to_event(1))
    pyro.sample("tags", dist.Categorical(moves[tags[:-1]]).to_event(1), obs=tags[1:])
    pyro.sample("tagged_words", dist.Categorical(emissions[tags]).to_event(1), obs=tagged_words)
    forward = emissions[:, words[0]].log()
    for word in words[1:]:
        forward = torch.logsumexp(forward.unsqueeze(1) + moves.log(), dim=0) + emissions[:, word].log()
    pyro.factor("words", forward.logsumexp(0))


@example(lambda: (positive(30), 6 * torch.rand(30) - 3, torch.randn(30)))
def animal_movement(steps, turns, cover):
    switching = pyro.sample("switching", dist.Normal(0.0, 1.0).expand([2, 2]).to_event(2))
    with pyro.plate("behaviours", 2):
        speed = pyro.sample("speed", dist.LogNormal(0.0, 1.0))
        persistence = pyro.sample("persistence", dist.Gamma(2.0, 1.0))
    belief, total = torch.full((2,), 0.5), 0.0
    for t in range(len(steps)):
        leave = torch.sigmoid(switching[0] + switching[1] * cover[t])
        moves = torch.stack([torch.stack([1 - leave[0], leave[0]]), torch.stack([leave[1], 1 - leave[1]])])
        fit = dist.Gamma(2.0, 2 / speed).log_prob(steps[t]) + dist.VonMises(0.0, persistence).log_prob(turns[t])
        belief = belief @ moves * fit.exp()
        total, belief = total + belief.sum().log(), belief / belief.sum()
    pyro.factor("track", total)


@example(lambda: (torch.randn(3, 25),))
def discrete_hmm_distribution(y):
    moves = transitions("moves", 3)
    means = pyro.sample("means", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
    with pyro.plate("series", len(y)):
        pyro.sample("y", dist.DiscreteHMM(torch.zeros(3), moves.log(), dist.Normal(means, 1.0), duration=25), obs=y)


@example(lambda: (labels(3, 20), positive(19)))
def continuous_time_chain(states, gaps):
    rates = pyro.sample("rates", dist.Exponential(1.0).expand([6]).to_event(1))
    generator = torch.zeros(3, 3)
    generator[~torch.eye(3, dtype=torch.bool)] = rates
    generator = generator - torch.diag(generator.sum(1))
    moves = torch.matrix_exp(generator * gaps[:, None, None])
    pyro.sample("states", dist.Categorical(moves[torch.arange(19), states[:-1]]).to_event(1), obs=states[1:])


@example(lambda: (labels(3, 12), labels(3, 12)))
def panel_with_a_stationary_start(first, fourth):
    moves = transitions("moves", 3)
    stationary = torch.linalg.solve((torch.eye(3) - moves + 1).T, torch.ones(3))
    with pyro.plate("people", len(first)):
        pyro.sample("first", dist.Categorical(stationary), obs=first)
        pyro.sample("fourth", dist.Categorical(torch.linalg.matrix_power(moves, 3)[first]), obs=fourth)
