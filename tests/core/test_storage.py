import json
import zipfile

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels

import dubio
from dubio import models
from tests.examples import line

X = np.linspace(0, 1, 12)[:, None]
Y = np.sin(5 * X[:, 0])


@pytest.fixture
def saved(tmp_path):
    dubio.fit(models.LinearRegression(), X, Y).save(path := tmp_path / "model.dubio")
    return path


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        manifest, tensors = json.loads(archive.read("manifest.json")), archive.read("tensors.safetensors")
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
        archive.writestr("tensors.safetensors", tensors)


def test_a_newer_or_altered_file_is_refused(saved):
    rewrite(saved, lambda manifest: manifest["contents"]["state"]["model"]["state"].update(intercept=False))
    with pytest.raises(dubio.InputError, match="altered or damaged"):
        dubio.load(saved)
    rewrite(saved, lambda manifest: manifest.update(format=2))
    with pytest.raises(dubio.InputError, match="newer dubio"):
        dubio.load(saved)


def test_damage_anywhere_is_an_error_or_harmless(saved):
    whole, expected = saved.read_bytes(), dubio.load(saved).predict(X).mean
    for position in range(0, len(whole), 23):
        saved.write_bytes(whole[:position])
        with pytest.raises(dubio.InputError, match=r"model\.dubio"):
            dubio.load(saved)
        saved.write_bytes(whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :])
        try:
            loaded = dubio.load(saved)
        except dubio.InputError:
            continue
        assert torch.equal(loaded.predict(X).mean, expected)


def test_a_failed_save_keeps_the_old_file_and_leaves_nothing_behind(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(dubio.InputError, match="No space left"):
        dubio.fit(models.GaussianProcess(), X, Y).save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


@pytest.mark.parametrize(
    "parts",
    [
        {"kernel": kernels.ScaleKernel(kernels.MaternKernel(1.5, ard_num_dims=1, active_dims=[0]))},
        {"kernel": kernels.RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(3, 6)) * kernels.PeriodicKernel()},
        {"kernel": kernels.RQKernel(lengthscale_constraint=gpytorch.constraints.Interval(0.1, 2.0))},
        {"kernel": kernels.PolynomialKernel(2), "mean": gpytorch.means.LinearMean(1)},
        {"mean": gpytorch.means.ZeroMean()},
    ],
)
def test_stock_kernels_and_means_open_from_the_file_alone(parts, tmp_path):
    posterior = dubio.fit(models.GaussianProcess(**parts), X, Y)
    posterior.save(tmp_path / "gp")
    loaded = dubio.load(tmp_path / "gp")
    assert torch.equal(loaded.predict(X + 0.1).variance, posterior.predict(X + 0.1).variance)
    assert dubio.fit(loaded.model, X, Y).log_evidence == posterior.log_evidence


class Stretched(kernels.RBFKernel):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, a, b, **options):
        return super().forward(self.factor * a, self.factor * b, **options)


@pytest.mark.parametrize(
    ("model", "other"),
    [
        (models.GaussianProcess(kernel=Stretched(2)), models.GaussianProcess(kernel=Stretched(3))),
        (models.PyroProgram(line), models.PyroProgram(lambda x, y=None: line(x + 1, y))),
    ],
)
def test_a_users_own_code_is_passed_back_in_and_other_code_is_noticed(model, other, tmp_path):
    posterior = dubio.fit(model, X, Y)
    posterior.save(path := tmp_path / "own")
    assert torch.equal(dubio.load(path, model=model).predict(X).mean, posterior.predict(X).mean)
    with pytest.raises(dubio.InputError, match=r"code=\w+\(\.\.\.\)"):
        dubio.load(path)
    with pytest.raises(dubio.InputError, match="not the one that it was fitted with"):
        dubio.load(path, model=other)


DAYS = pd.Series(pd.date_range("2024-01-01", periods=12, freq="MS", tz="Europe/Zurich"))


@pytest.mark.parametrize(
    "labels",
    [pd.cut(Y, 3), pd.cut(range(12), [0, 5, np.inf], right=False), pd.cut(DAYS, 2), [*DAYS.dt.date[:2]] * 6],
    ids=["bands", "open_bands", "bands_of_time", "dates"],
)
def test_bands_and_dates_come_back_as_the_same_classes(labels, tmp_path):
    posterior = dubio.fit(models.LogisticRegression(prior_variance=1), X, labels, dubio.inference.MAP(starts=1))
    posterior.save(tmp_path / "model")
    before, after = posterior.predict(X), dubio.load(tmp_path / "model").predict(X)
    assert after.classes == before.classes
    assert torch.equal(after.log_prob(labels), before.log_prob(labels))
