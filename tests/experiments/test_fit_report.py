"""What the page of `dubio fit` says of classes."""

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats

import dubio
from dubio import models
from dubio.experiments.commands.fit.cross_validation import cross_validate
from dubio.experiments.commands.fit.report import _curves


def test_the_curves_are_the_rarer_class_s_and_give_its_areas():
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.normal(size=(300, 1)))
    common = (x + torch.tensor(rng.normal(size=(300, 1))) > -1).double()
    labels, rows = np.array(["bad", "good"])[common[:, 0].long()], torch.arange(300)

    def fit(chosen):
        return dubio.fit(models.LogisticRegression(), x[chosen], labels[chosen])

    held_out = cross_validate(fit, x, common, ("bad", "good"), [(rows[:100], rows[100:])])
    _curves(held_out, figure := Figure())
    chances, is_bad = held_out.folds[0].predictive.probs[:, 0].numpy(), labels[100:] == "bad"
    area = stats.mannwhitneyu(chances[is_bad], chances[~is_bad]).statistic / is_bad.sum() / (~is_bad).sum()
    precision = np.mean([is_bad[chances >= chance].mean() for chance in chances[is_bad]])
    shown = [axes.get_legend().get_texts()[0].get_text() for axes in figure.axes]
    assert shown == [f" bad ({precision:.2f})", f" bad ({area:.2f})"]
