import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import dubio
from dubio import inference, models
from dubio.estimators import Classifier, Regressor
from tests.checks import check_close

LINEAR = Regressor(models.LinearRegression())
NETWORK = Classifier(models.NeuralNetwork(hidden=(8,), task="classification"), inference.Ensemble(members=2, steps=60))


# The checks fit noise on a handful of rows, which is rightly warned about.
@pytest.mark.filterwarnings("ignore::dubio.ConvergenceWarning", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [LINEAR, NETWORK], ids=["regressor", "classifier"])
def test_it_passes_scikit_learns_checks(estimator):
    results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_a_pipeline_gives_the_posteriors_own_numbers():
    x, y = load_diabetes(return_X_y=True)
    mean, sd = make_pipeline(StandardScaler(), LINEAR).fit(x, y).predict(x[:5], return_std=True)
    expected = dubio.fit(models.LinearRegression(), x, y).predict(x[:5])
    check_close(mean, expected.mean, rtol=1e-6)
    check_close(sd**2, expected.variance, rtol=1e-6)


def test_a_search_picks_the_model_that_fits_and_text_columns_pass_through():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(-3, 3, 60), "lot": rng.choice(["u", "v"], 60)})
    y = np.cos(2 * table.x) + (table.lot == "u") + 0.1 * rng.normal(size=60)
    search = GridSearchCV(Regressor(), {"model": [models.LinearRegression(), models.GaussianProcess()]}, cv=2)
    best = search.fit(table, y).best_estimator_
    assert best.model == models.GaussianProcess()
    low, high = best.predict_interval(pd.DataFrame({"x": [0.0, 0.0], "lot": ["u", "v"]}))
    assert ((low < [2, 1]) & (high > [2, 1]) & (high - low < 0.8)).all()


def test_a_search_reaches_the_settings_inside_a_model_and_a_method():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (60, 1))
    y = np.cos(2 * x[:, 0]) + 0.1 * rng.normal(size=60)
    model = models.GaussianProcess(kernel=models.kernels.RBF(variance=1.0), noise_variance=1.0)
    grid = {"gp__model__noise_variance": [100.0, 0.01], "gp__model__kernel__lengthscale": [0.8, 50.0]}
    best = GridSearchCV(Pipeline([("gp", Regressor(model))]), grid, cv=2).fit(x, y).best_estimator_["gp"]
    assert best.model == models.GaussianProcess(
        kernel=models.kernels.RBF(variance=1.0, lengthscale=0.8), noise_variance=0.01
    )
    assert model.noise_variance == 1.0
    assert best.get_params()["model__kernel__lengthscale"] == 0.8

    changed = Classifier().set_params(model__effort=2, method=inference.NUTS(), method__draws=7)
    assert (changed.model, changed.method.draws) == (models.Auto(effort=2, task="classification"), 7)
    with pytest.raises(dubio.InputError, match=r"'model__noise'; did you mean 'noise_"):
        best.set_params(model__noise=1.0)
    with pytest.raises(dubio.InputError, match="give method a value first"):
        best.set_params(method__draws=5)


def test_probabilities_follow_the_classes_and_the_wrong_wrapper_is_named():
    iris = load_iris()
    labels = iris.target_names[::-1][iris.target]
    model = models.LogisticRegression(prior_variance=4.0)
    classifier = Classifier(model, inference.Laplace()).fit(iris.data, labels)
    assert classifier.score(iris.data, labels) > 0.9
    assert tuple(classifier.classes_) == classifier.predict_distribution(iris.data).classes
    with pytest.raises(dubio.InputError, match=r"needs dubio\.estimators\.Classifier"):
        Regressor(model).fit(iris.data, iris.target)
