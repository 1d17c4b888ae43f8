"""A Gaussian process over a grid, which learns how much each knob matters."""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from threadpoolctl import ThreadpoolController

from tiletune.autotune.search.grid import KnobAxis

_FIT_STEPS = 12
_STEP_SIZE = 0.25
_USUAL_NOISE = 0.02
_LEAST_NOISE = 1e-3
# Spread of the logarithm of each weight, before any trial is seen.
_WEIGHT_DOUBT = 1.0
_turn = threading.Lock()
_thread_pools = functools.cache(ThreadpoolController)


@contextmanager
def one_core() -> Iterator[None]:
    """The matrices are small and compilers hold every core, so BLAS threads would only wait on each other."""
    with _turn, _thread_pools().limit(limits=1, user_api="blas"):
        yield


class Surrogate:
    """Two rows correlate as exp(-sum of weight × gap). `trend` has a column for each linear term."""

    def __init__(self, axes: Sequence[KnobAxis], trend: np.ndarray) -> None:
        self.axes = axes
        self.trend = trend
        self.gaps = [(axis, gap) for axis in axes for gap in axis.gaps]
        # At these weights two rows drawn at random correlate by about 1/e, however many knobs there are.
        weights = [2 / len(axes) / len(axis.gaps) for axis, _ in self.gaps]
        self.usual = np.log([*weights, _USUAL_NOISE])
        self.logs = self.usual.copy()

    def fit(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Climbs the posterior of the weights and the noise, from where the last fit ended."""
        gaps = np.stack([gap[np.ix_(axis.codes[rows], axis.codes[rows])].ravel() for axis, gap in self.gaps])
        linear = self.trend[rows] @ self.trend[rows].T
        size, energy = len(rows), np.zeros_like(self.logs)
        for step in range(1, _FIT_STEPS + 1):
            weights = np.exp(self.logs)
            near = np.exp(-weights[:-1] @ gaps).reshape(size, size)
            inverse = np.linalg.inv(near + linear + (weights[-1] + _LEAST_NOISE) * np.eye(size))
            pull = inverse @ values
            misfit = np.outer(pull, pull) / _variance(values, pull) - inverse
            slope = weights * np.append(-gaps @ (misfit * near).ravel(), np.trace(misfit)) / 2
            slope -= (self.logs - self.usual) / _WEIGHT_DOUBT**2
            energy += slope**2
            self.logs += _STEP_SIZE * slope / np.sqrt(energy / step + 1)

    def covariance(self, rows: np.ndarray) -> np.ndarray:
        """Before any trial: a line for each of `rows`, against every row of the grid."""
        weights = iter(np.exp(self.logs))
        distance = np.zeros((len(self.trend), len(rows)), np.float32)
        for axis in self.axes:
            table = np.sum([next(weights) * gap[:, axis.codes[rows]] for gap in axis.gaps], axis=0)
            distance -= table.astype(np.float32)[axis.codes]
        near = np.exp(distance, out=distance)
        near += self.trend @ self.trend[rows].T
        return near.T

    @property
    def noise(self) -> float:
        return float(np.exp(self.logs[-1])) + _LEAST_NOISE


class Forecast:
    """What a surrogate expects of every row, given the `values` seen at `rows`."""

    def __init__(self, model: Surrogate, rows: np.ndarray, values: np.ndarray) -> None:
        self._model = model
        covariance = model.covariance(rows)
        among = covariance[:, rows].astype(float) + model.noise * np.eye(len(rows))
        whiten = np.linalg.inv(np.linalg.cholesky(among))
        white = whiten @ values
        self._scale = _variance(white, white)
        self._explained = whiten.astype(np.float32) @ covariance
        self._pending: list[np.ndarray] = []
        self._left = 1 + (model.trend**2).sum(1) - np.einsum("ij,ij->j", self._explained, self._explained)
        self.mean = white.astype(np.float32) @ self._explained

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self._scale * np.maximum(self._left, 1e-6))

    def expect(self, row: int) -> None:
        """Takes it that `row` will turn out as forecast, so that the rest of a batch looks elsewhere."""
        shared = self._model.covariance(np.array([row]))[0] - self._explained[:, row] @ self._explained
        for earlier in self._pending:
            shared -= earlier[row] * earlier
        self._pending.append(shared / (max(float(shared[row]), 0) + self._model.noise) ** 0.5)
        self._left -= self._pending[-1] ** 2


def _variance(left: np.ndarray, right: np.ndarray) -> float:
    return max(float(left @ right) / len(left), 1e-6)
