"""scikit-learn's digits: accuracy, calibration, and whether mutual information tells a digit left out of training."""

import time
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from torch import nn

import dubio
from benchmarks.harness import Ledger, arguments, cases, one_thread, show
from dubio import inference, models

X, Y = load_digits(return_X_y=True)
FOLDS = list(StratifiedKFold(5, shuffle=True, random_state=0).split(X, Y))
BINS = 10


def dense(classes: int) -> models.NeuralNetwork:
    return models.NeuralNetwork(task="classification")


def convolutional(classes: int) -> models.NeuralNetwork:
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, classes)
    return models.NeuralNetwork(module=nn.Sequential(*layers), input_shape=(1, 8, 8), task="classification")


CASES = {
    "Ensemble": (dense, inference.Ensemble()),
    "Laplace": (dense, inference.Laplace()),
    "Dropout": (dense, inference.Dropout()),
    "SWAG": (dense, inference.SWAG()),
    "Auto": (lambda classes: models.Auto(task="classification"), None),
    "convolutional": (convolutional, inference.Ensemble(steps=400, batch_size=32)),
}


def classify(case: str) -> dict[str, float]:
    """Every image is predicted once, by a fit to the other four folds."""
    (model, method), probs, began = CASES[case], np.zeros((len(Y), 10)), time.process_time()
    for seed, (train, test) in cases(enumerate(FOLDS)):
        probs[test] = dubio.fit(model(10), X[train], Y[train], method, seed).predict(X[test]).probs.numpy()
    right, confidence = probs.argmax(1) == Y, probs.max(1)
    gaps = np.bincount(np.minimum(confidence * BINS, BINS - 1).astype(int), right - confidence)
    seconds = (time.process_time() - began) / len(FOLDS)
    return {"accuracy": right.mean(), "ECE": np.abs(gaps).sum() / len(Y), "seconds": seconds}


def tell_apart(case: str, digit: int) -> float:
    """The AUROC between all images of `digit` and the test images of the others."""
    (model, method), (train, test) = CASES[case], FOLDS[digit % len(FOLDS)]
    train, test = train[Y[train] != digit], np.union1d(test, np.flatnonzero(digit == Y))
    posterior = dubio.fit(model(9), X[train], Y[train], method, digit)
    return roc_auc_score(Y[test] == digit, posterior.predict(X[test]).mutual_information)


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    one_thread()
    ledger, rows = Ledger(options.resume), []
    for case in options.only or cases(CASES):
        found = ledger.get(f"digits, {case}", partial(classify, case))
        areas = [ledger.get(f"digits, {case}, without {n}", partial(tell_apart, case, n)) for n in cases(range(10))]
        figures = f"{found['accuracy']:.1%}", f"{found['ECE']:.3f}", f"{np.mean(areas):.3f}", f"{min(areas):.3f}"
        rows.append([case, *figures, f"{found['seconds']:.1f}"])
    show(["method", "accuracy", "ECE", "mean AUROC", "worst AUROC", "seconds"], rows, "digits:methods")


if __name__ == "__main__":
    main()
