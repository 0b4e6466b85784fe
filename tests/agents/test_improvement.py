"""The default's fast acquisition, against plain linear algebra, sampling and BoTorch's hypervolumes."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.utils.multi_objective.box_decompositions import DominatedPartitioning
from scipy import integrate, stats

from dubio import agents
from dubio.agents.optimization.fantasies import Fantasies
from dubio.agents.optimization.improvement import Objective
from dubio.agents.optimization.local_search import AutogradSearch, FiniteDifferenceSearch, GradientSearch
from dubio.agents.optimization.pareto import undominated, undominated_boxes
from tests.checks import check_close

SQUARE = dict.fromkeys("ab", agents.Real(0, 1))
DESCRIBED = agents.Category(list("pqr"), descriptors=[[0, 1.0], [1, 0.2], [3, 0.5]])


def results(space, count, seed):
    table, rng = (
        agents.Optimizer(space, maximize="y", seed=seed).ask(count)[list(space.factors)],
        np.random.default_rng(seed),
    )
    noise = 0.1 * rng.normal(size=(2, count))
    return table.assign(y=np.sin(5 * table.a) + table.b + noise[0], z=table.a * table.b - table.b + noise[1])


def campaign(factors=SQUARE, earlier=False, **goals):
    optimizer = agents.Optimizer(space := agents.Space(factors), **goals)
    optimizer.tell(results(space, 10, 0))
    if earlier:
        optimizer.tell(results(space, 20, 1), campaign="before")
    return optimizer, space


def search_of(optimizer, pending, step=11):
    with optimizer._known().scoring(agents.ExpectedImprovement(), pending, step, cost=optimizer._cost_model) as found:
        return found[0]


def test_fantasies_are_each_process_conditioned_on_noise_free_values():
    fit, rng = campaign(maximize="y")[0]._known().fits["y"], np.random.default_rng(0)
    mixture, points = fit.average.for_choosing, rng.random((5, 2))
    model = Fantasies(fit, points[:2], rng.normal(size=(len(mixture.draws.noise), 2, 3)))
    means, sds = model.moments(points[2:])
    for k in (0, 1):
        one = type(mixture)(mixture.draws.at(slice(k, k + 1)), mixture.x, mixture.y)
        mean, covariance = (part.numpy() for part in one.joint(torch.from_numpy(points)))
        slopes = np.linalg.solve(covariance[:2, :2], covariance[:2, 2:]).T
        check_close(means[:, k], mean[2:, None] + slopes @ (model.at_pending[:, k] - mean[:2, None]), atol=1e-3)
        check_close(sds[:, k, 0] ** 2, np.diag(covariance[2:, 2:] - slopes @ covariance[:2, 2:]), atol=1e-4)


def test_the_improvement_is_what_a_run_adds_to_joint_samples_with_the_pending_runs():
    optimizer, space = campaign(maximize="y", limits={"z": (None, -0.3)})
    known, settings = optimizer._known(), [(0.3, 0.9), (0.45, 0.7), (0.35, 1.0), (0.2, 0.95)]
    points, rng, gains = space._points(settings), np.random.default_rng(0), []
    for k in range(len(known.fits["y"].average.for_choosing.draws.noise)):
        samples = {}
        for name, fit in known.fits.items():
            mixture = fit.average.for_choosing
            one = type(mixture)(mixture.draws.at(slice(k, k + 1)), mixture.x, mixture.y)
            samples[name] = rng.multivariate_normal(*(part.numpy() for part in one.joint(points)), 20_000)
        best = float(agents.ExpectedImprovement()._best(known._unassisted[0]))
        excess = (samples["y"] - best).clip(0) * (samples["z"] >= known.fits["z"].standardised(-0.3))
        gains.append((excess[:, 2:] - excess[:, :2].max(1, keepdims=True)).clip(0))
    gains = np.concatenate(gains)
    found = np.stack([search_of(optimizer, settings[:2], step)(points[2:]).exp() for step in range(40)])
    error = np.hypot(found.std(0) / 40**0.5, gains.std(0) / len(gains) ** 0.5)
    assert gains.mean(0).max() > 20 * error.max()
    assert (np.abs(found.mean(0) - gains.mean(0)) < 5 * error).all()


@pytest.mark.parametrize("width", [1e-5, 0.02, 2.0])
@pytest.mark.parametrize("mean", [0.3, -1.0, 4.0])
def test_the_gain_from_matching_is_its_integral(mean, width):
    exact = integrate.quad(
        lambda t: (width - abs(t)) * stats.norm.pdf(0.3 + t, mean, 0.5), -width, width, points=[0], epsabs=0
    )
    check_close(Objective(None, 0.3).log_excess(*np.array([mean, 0.5, -width])), np.log(exact[0]), atol=1e-4)


@pytest.mark.parametrize("objectives", [2, 3, 4])
def test_the_boxes_give_botorchs_hypervolume_gain(objectives):
    values = torch.from_numpy(np.random.default_rng(0).normal(size=(30, objectives)).round(1))
    levels, *corners = undominated_boxes((front := values[:25][undominated(values[:25])]).numpy())
    lower, upper = (np.take_along_axis(levels, corner, 0) for corner in corners)

    def volume(rows):
        return DominatedPartitioning(torch.from_numpy(levels[0]), rows).compute_hypervolume()

    for point in values[25:] + 1:
        added = (np.minimum(point.numpy(), upper) - lower).clip(0).prod(1).sum()
        check_close(added, volume(torch.cat([front, point[None]])) - volume(front), atol=1e-9)


def test_two_objectives_get_the_mean_hypervolume_gain_of_samples():
    optimizer, space = campaign(maximize=["y", "z"])
    points, rng = space._points([(0.3, 0.3), (0.9, 0.1)]), np.random.default_rng(0)
    levels, *corners = undominated_boxes(optimizer._known()._unassisted[1].numpy())
    lower, upper = (np.take_along_axis(levels, corner, 0) for corner in corners)
    moments = [fit.average.for_choosing.marginals(points.numpy()) for fit in optimizer._known().fits.values()]
    samples = np.stack([rng.normal(mean.mean(0), np.sqrt(var).mean(0), (4000, 2)) for mean, var in moments], -1)
    gains = (np.minimum(samples[..., None, :], upper) - lower).clip(0).prod(-1).sum(-1)
    assert (
        abs(search_of(optimizer, [])(points).exp().numpy() - gains.mean(0)) < 5 * gains.std(0) / 4000**0.5 + 1e-4
    ).all()


@pytest.mark.parametrize(
    "options",
    [
        {"maximize": "y", "limits": {"z": (-0.6, -0.1)}, "cost": lambda a, b: 1 + a * b},
        {"maximize": "y", "match": {"z": -0.3}},
        {"minimize": "y", "factors": SQUARE | {"c": DESCRIBED}, "earlier": True},
    ],
    ids=["limit and cost", "two with a match", "descriptors and an earlier campaign"],
)
@pytest.mark.parametrize("pending", [0, 3])
def test_the_gradient_is_that_of_the_values(options, pending):
    optimizer, space = campaign(**options)
    fast, points = search_of(optimizer, space._sobol(3, 5)[:pending]), space._sample(4, 6).numpy()
    assert isinstance(fast, GradientSearch)
    free = np.ones(points.shape[1], bool)
    values, gradients = FiniteDifferenceSearch(fast, space).value_and_gradient(points, free)
    found = fast.value_and_gradient(points, free)
    check_close(found[0], values, 1e-6, atol=1e-6)
    check_close(found[1], gradients, 1e-2, atol=1e-3 * np.abs(gradients).max())


def test_both_searches_find_the_known_maximum_under_linear_constraints():
    rules = [agents.Mixture(list("abc"), total=10), agents.LinearConstraint({"a": 1, "b": -1}, at_most=2)]
    space = agents.Space(dict.fromkeys("abc", agents.Real(0, 10)), constraints=rules)

    def closeness(points):
        return -50 * (points.flatten(1) - points.new_tensor([0.8, 0.1, 0.1])).square().sum(1)

    starts = space._points(space._read(pd.DataFrame({"a": [1.0], "b": [3.0], "c": [6.0]})))
    for search in (FiniteDifferenceSearch(closeness, space), AutogradSearch(closeness, space)):
        check_close(search.maximise(starts, torch.ones(3, dtype=torch.bool))[0], [0.55, 0.35, 0.1], atol=5e-3)
