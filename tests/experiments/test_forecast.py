import io

import numpy as np
import pandas as pd
from scipy import stats

import dubio
from dubio.experiments.config.parsing import parse_config, read_config
from dubio.experiments.execution.runner import run_experiment
from tests.checks import check_close


def test_the_shipped_co2_kernel_forecasts_through_the_gaps(tmp_path):
    # A subset keeps this quick; the settings are otherwise the shipped ones.
    shipped = read_config("co2")
    text = shipped.resolved().replace('placement = "random"', 'placement = "random"\nsubset = 300')
    results = pd.read_csv(io.StringIO(run_experiment(parse_config(text, "co2", tmp_path), tmp_path, 1).results))
    x, y = (part.numpy() for part in shipped.tasks[0][0].data._with_blanks)
    assert (len(y), np.isnan(y).sum(), round(x[0, 0], 2)) == (2284, 59, 1958.24)

    composed = results[results.arm == "composed"]
    mean, scores = composed[composed.metric == "mean"].set_index("step").value, composed.set_index("metric").value
    gaps, future = np.flatnonzero(np.isnan(y)), np.arange(1827, 2284)
    assert sorted(mean.index) == [*gaps, *future]
    check_close(scores["rmse"], np.sqrt(np.mean((mean[future] - y[future]) ** 2)))
    assert scores["rmse"] < np.sqrt(np.mean((y[1826] - y[future]) ** 2)) / 2  # far better than repeating the last week
    saved = dubio.load(next(tmp_path.glob("trials/mauna-loa/composed/seed-0/*.dubio"))).predict(x[future])
    check_close(scores["log_likelihood"], stats.norm(saved.mean, saved.variance.sqrt()).logpdf(y[future]).mean())
    assert "data:image" in (tmp_path / "report.html").read_text()
