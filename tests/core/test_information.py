import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import linalg, stats

import dubio
from dubio import Gaussian, ProbabilityTable
from tests.checks import check_close

RNG = np.random.default_rng(0)


def random_gaussian(size, rank=None):
    root = RNG.normal(size=(size, rank or size + 2))
    return Gaussian(RNG.normal(size=size), root @ root.T)


G, OTHER, SINGULAR = random_gaussian(5), random_gaussian(5), random_gaussian(4, rank=2)
MEAN, COVARIANCE = G.mean.numpy(), G.covariance.numpy()
PROBS = RNG.dirichlet([1] * 24).reshape(2, 3, 4)
TABLE = ProbabilityTable(PROBS, ["a", "b", "c"])


@pytest.mark.parametrize("size", [1, 3])
def test_the_density_integrates_to_one(size):
    axis = np.arange(-12, 12, 0.4)
    points = np.stack(np.meshgrid(*[axis] * size), -1)
    check_close(Gaussian([0.3] * size, np.eye(size) + 0.5).log_prob(points).exp().sum() * 0.4**size, 1)


def test_the_density_is_a_conditional_times_a_marginal():
    x = RNG.normal(size=5)
    rest = G.conditional({4: x[4], 1: x[1]})
    check_close(G.log_prob(x), stats.multivariate_normal(MEAN, COVARIANCE).logpdf(x))
    check_close(G.log_prob(x), rest.log_prob(x[[0, 2, 3]]) + G[4, 1].log_prob(x[[4, 1]]))
    check_close(rest.covariance, np.linalg.inv(np.linalg.inv(COVARIANCE)[np.ix_([0, 2, 3], [0, 2, 3])]))


def test_a_sum_is_a_map_of_the_stacked_vector():
    both = Gaussian(np.r_[MEAN, OTHER.mean], linalg.block_diag(COVARIANCE, OTHER.covariance))
    for sign, result in ((1, G + OTHER), (-1, G - OTHER)):
        mapped = np.c_[np.eye(5), sign * np.eye(5)] @ both
        check_close(result.mean, mapped.mean)
        check_close(result.covariance, mapped.covariance)
    check_close((1 - 3 * G / 2).mean, 1 - 1.5 * MEAN)
    check_close((1 - 3 * G / 2).covariance, 2.25 * COVARIANCE)


def test_an_affine_map_has_the_moments_of_mapped_draws():
    matrix, count = RNG.normal(size=(2, 5)), 50_000
    mapped, draws = G.affine(matrix, [1, 2]), G.draw(count, seed=1) @ torch.tensor(matrix.T) + torch.tensor([1, 2])
    assert ((draws.mean(0) - mapped.mean).abs() < 4 * (mapped.variance / count).sqrt()).all()
    spread = ((mapped.variance.outer(mapped.variance) + mapped.covariance**2) / count).sqrt()
    assert ((draws.T.cov() - mapped.covariance).abs() < 4 * spread).all()


def test_entropies_and_divergences_have_their_known_values():
    standard, wide = Gaussian(0, 1), Gaussian(1, 4)
    check_close([standard.entropy(), standard.kl(wide), wide.kl(standard)], [1.418939, 0.443147, 1.306853], 1e-6)
    check_close(G.entropy(), stats.multivariate_normal(MEAN, COVARIANCE).entropy())
    peers = (torch.distributions.MultivariateNormal(each.mean, each.covariance) for each in (G, OTHER))
    check_close([G.kl(OTHER), G.kl(G)], [torch.distributions.kl_divergence(*peers), 0])
    check_close(ProbabilityTable([5] * 7, normalize=True).entropy(), math.log(7))
    check_close(TABLE.entropy(), stats.entropy(PROBS.ravel()))


@pytest.mark.parametrize("rho", [0, 1e-6, 0.6, -0.999999])
def test_a_correlation_has_its_known_information_in_any_units(rho):
    pair = Gaussian([0, 0], np.array([[1, rho], [rho, 1]]) * np.outer([1e-12, 1e9], [1e-12, 1e9]))
    check_close(pair.mutual_information(0, 1), -math.log1p(-(rho**2)) / 2, 1e-8, 1e-30)


def test_mutual_information_is_the_divergence_from_the_product_of_marginals():
    product = Gaussian(MEAN, linalg.block_diag(COVARIANCE[:2, :2], COVARIANCE[2:, 2:]))
    check_close([G.mutual_information([0, 1], [2, 3, 4]), G.mutual_information([2, 3, 4], [0, 1])], G.kl(product))
    product = ProbabilityTable(PROBS.sum((1, 2))[:, None, None] * PROBS.sum(0))
    check_close([TABLE.mutual_information("a", [1, 2]), TABLE.mutual_information(["b", "c"], 0)], TABLE.kl(product))
    noisy = np.tile(np.eye(5), (2, 1)) @ G + Gaussian([0] * 10, [0] * 5 + [0.3] * 5)
    check_close(
        noisy.mutual_information(range(5), range(5, 10)), np.linalg.slogdet(np.eye(5) + COVARIANCE / 0.3)[1] / 2
    )


@pytest.mark.parametrize("joint", [G, TABLE], ids=["gaussian", "table"])
def test_conditional_information_obeys_the_chain_rule(joint):
    found = joint.mutual_information(0, 1, given=2)
    check_close(found, joint.mutual_information(0, [1, 2]) - joint.mutual_information(0, 2))
    check_close(found, joint.entropy(0, given=2) - joint.entropy(0, given=[1, 2]))


def test_tables_obey_the_sum_product_and_bayes_rules():
    check_close(TABLE["c", "a"].probs, PROBS.sum(1).T)
    for a, b, c in np.ndindex(PROBS.shape):
        b_given_a = TABLE.conditional({"a": a})["b"].probs[b]
        check_close(TABLE["a"].probs[a] * b_given_a * TABLE.conditional({"b": b, "a": a}).probs[c], PROBS[a, b, c])
        check_close(TABLE.conditional({"b": b})["a"].probs[a], b_given_a * TABLE["a"].probs[a] / TABLE["b"].probs[b])


def test_information_vanishes_exactly_under_conditional_independence():
    xor = ProbabilityTable([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], normalize=True)
    check_close([xor.mutual_information(0, 1), xor.mutual_information(0, 1, given=2)], [0, math.log(2)])
    fork = ProbabilityTable(PROBS.sum(1)[:, None] * PROBS.sum(0) / PROBS.sum((0, 1)))
    check_close(fork.mutual_information(0, 1, given=2), 0)
    assert fork.mutual_information(0, 1) > 1e-4
    assert ProbabilityTable([0.5, 0.5]).kl(ProbabilityTable([1, 0])) == math.inf


def test_jensens_gap_closes_only_for_a_constant():
    uniform = ProbabilityTable(np.ones(PROBS.shape), normalize=True)
    check_close([uniform.kl(TABLE), uniform.kl(uniform)], [np.log(PROBS.mean()) - np.log(PROBS).mean(), 0])
    assert uniform.kl(TABLE) > 0


def test_singular_covariances_are_exact():
    x = SINGULAR.draw()[0]
    for known in ([0, 1], [0, 1, 2]):
        rest = SINGULAR.conditional({i: x[i] for i in known})
        check_close(rest.mean, x[len(known) :])
        assert not rest.covariance.any()
    assert (SINGULAR.rank, SINGULAR.entropy(), SINGULAR.mutual_information([0, 1], 2)) == (2, -math.inf, math.inf)
    assert SINGULAR.mutual_information(2, 3, given=[0, 1]) == 0
    lift = RNG.normal(size=(7, 5))
    check_close((lift @ G).kl(lift @ OTHER), G.kl(OTHER))
    assert SINGULAR.kl(G[:4]) == G[:4].kl(SINGULAR) == SINGULAR.kl(SINGULAR + 1) == math.inf
    assert SINGULAR.kl(random_gaussian(4, rank=2)) == math.inf
    check_close([Gaussian(2, 0).kl(Gaussian(2, 0)), Gaussian(2, 0).draw().item()], [0, 2])


def test_names_are_matched_not_positions():
    frame = pd.DataFrame(RNG.normal(size=(20, 3)), columns=["a", "b", "c"])
    fitted, backwards = Gaussian(frame.mean(), frame.cov()), frame[["c", "b", "a"]]
    check_close(fitted.kl(Gaussian(backwards.mean(), frame.cov())), 0)
    check_close(fitted.log_prob(backwards), fitted.log_prob(frame.to_numpy()))
    check_close((fitted - backwards.mean()).mean, 0)
    check_close(Gaussian([0] * 3, backwards.cov(), frame.columns).covariance, frame.cov())
    check_close(Gaussian(frame.mean(), backwards.var()).variance, frame.var())
    assert fitted.conditional({"b": 1}).names == ("a", "c")
    check_close(TABLE.kl(TABLE["c", "a", "b"]), 0)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Gaussian([0, 0], [[1, 2], [2, 1]]), "negative variance"),
        (lambda: Gaussian([0, 0], [[1, 0], [0.5, 1]]), "not symmetric"),
        (lambda: Gaussian([0, 0], np.eye(3)), "shape"),
        (lambda: Gaussian([0, math.nan], 1), "missing value"),
        (lambda: SINGULAR.log_prob([0] * 4), "rank is 2 of 4"),
        (lambda: SINGULAR.conditional({0: 1, 1: 1, 2: 1}), "impossible"),
        (lambda: G[0, 0], "twice"),
        (lambda: G[[True, False]], "not a variable"),
        (lambda: G[5], "0 to 4"),
        (lambda: G + SINGULAR, "over 5 variables"),
        (lambda: G * G, "not Gaussian"),
        (lambda: TABLE["bb"], "did you mean 'b'"),
        (lambda: TABLE.conditional({"a": -1}), "values 0 to 1"),
        (lambda: ProbabilityTable([[1, 0], [0, 0]]).conditional({0: 1}), "impossible"),
        (lambda: ProbabilityTable([1, 2]), "normalize=True"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(dubio.InputError, match=message):
        attempt()
