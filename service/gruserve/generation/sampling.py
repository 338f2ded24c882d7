"""Picks a class for each row of scores. What a row gets depends on its own settings and draw alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gruserve.bundle import Array


class Sampling(NamedTuple):
    temperature: float
    top_k: float
    top_p: float
    takes_logs: bool


class Sampler:
    def __init__(self, rows: Sequence[Sampling]) -> None:
        temperature, top_k, top_p, takes_logs = np.array(rows, np.float64).T[:, :, None]
        self._is_greedy = temperature[:, 0] == 0
        self._all_greedy, self._any_greedy = self._is_greedy.all(), self._is_greedy.any()
        self._temperature = np.where(temperature == 0, 1, temperature)
        self._takes_logs = takes_logs.astype(bool) if takes_logs.any() else None
        self._narrowed = np.flatnonzero(np.isfinite(top_k) | (top_p < 1))
        self._top_k, self._top_p = top_k[self._narrowed], top_p[self._narrowed]

    def pick(self, scores: Array, draws: Array) -> Array:
        """scores: [rows, classes]. draws: [rows, 1], from 0 to below 1. Even scores of NaN give a class."""
        if self._all_greedy:
            return np.asarray(scores.argmax(1))
        logits = scores.astype(np.float64)
        if self._takes_logs is not None:
            np.log(logits, out=logits, where=self._takes_logs)
        logits -= logits.max(1, keepdims=True)
        logits /= self._temperature
        weights = np.exp(logits, out=logits)
        if self._narrowed.size:
            weights[self._narrowed] = self._narrow(weights[self._narrowed])
        totals = weights.cumsum(1)
        picked: Array = (totals > draws * totals[:, -1:]).argmax(1)
        return np.where(self._is_greedy, scores.argmax(1), picked) if self._any_greedy else picked

    def _narrow(self, weights: Array) -> Array:
        """To the top_k likeliest, and of those to the fewest that reach top_p. On a tie, the lower ids stay."""
        ranked = np.sort(weights)[:, ::-1]
        is_among = np.arange(weights.shape[1]) < self._top_k
        totals = (ranked * is_among).cumsum(1)
        count = (is_among & (totals - ranked < self._top_p * totals[:, -1:])).sum(1, keepdims=True)
        least = np.take_along_axis(ranked, count - 1, 1)
        stays = weights >= least
        if np.count_nonzero(stays) > count.sum():
            is_tied = weights == least
            stays &= ~is_tied | (is_tied.cumsum(1) <= count - (weights > least).sum(1, keepdims=True))
        narrowed: Array = weights * stays
        return narrowed
