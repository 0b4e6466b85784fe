"""Drops the parameters of a fit that are not worth their price, as its Laplace approximation judges them."""

from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A mode, with the Gaussian around it."""

    point: np.ndarray
    free: np.ndarray  # which of them may differ from the prior's `centre`
    centre: np.ndarray
    loss: float = np.inf  # with the price of its weights
    covariance: np.ndarray = np.zeros((0, 0))  # of those that are free

    def worths(self) -> np.ndarray:
        """Twice the log likelihood that is lost if each is set to zero."""
        worths = np.full(len(self.point), np.inf)
        worths[self.free] = self.point[self.free] ** 2 / self.covariance.diagonal().clip(1e-300)
        return worths

    def without(self, place: int) -> "Estimate":
        """With one set to zero, and the others moved to make up for it (Hassibi and Stork, 1993)."""
        point, free, own = self.point.copy(), self.free.copy(), int(self.free[:place].sum())
        column, others = self.covariance[own], np.arange(len(self.covariance)) != own
        point[free] -= column * point[place] / column[own]
        point[place], free[place] = 0.0, False
        covariance = (self.covariance - np.outer(column, column / column[own]))[others][:, others]
        return self._replace(point=point, free=free, covariance=covariance)

    def without_last(self, first: int, end: int, price: float) -> "Estimate":
        """Without those from some place after `first` up to the `end`, if together they are not worth `price` each."""
        best, shorter, gain, most = self, self, 0.0, 0.0
        for place in first + np.flatnonzero(self.free[first:end])[::-1]:
            gain += price - shorter.worths()[place]
            shorter = shorter.without(place)
            best, most = (shorter, gain) if gain > most else (best, most)
        return best

    def without_weakest(self, prices: np.ndarray) -> "Estimate":
        """By backward elimination among the first parameters, which have these `prices`. Those with none stay."""
        fewer, priced = self, np.flatnonzero(prices)
        while (worths := fewer.worths()[priced] / prices[priced]).min() < 1:
            fewer = fewer.without(int(priced[worths.argmin()]))
        return fewer
