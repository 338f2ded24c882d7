"""The highest scores along an array's last axis."""

from math import isqrt

import numpy as np

from gruserve.bundle import Array

# So few scores are sorted sooner than they are sifted.
FEW_SCORES = 2000
GROUPS_FOR_EACH = 4


def top_of(scores: Array, count: int) -> tuple[Array, Array]:
    """Their indices and their values, the highest first, and the lower index first on a tie. None may be NaN."""
    rows = scores.reshape(-1, scores.shape[-1])
    ranked = rows if rows.dtype.kind == "f" else rows.astype(np.float64)
    if rows.size > FEW_SCORES and rows.shape[1] > 2 * GROUPS_FOR_EACH * count:
        indices = _among_best_columns(ranked, count)
    else:
        indices = np.argsort(-ranked, axis=1, kind="stable")[:, :count]
    shape = (*scores.shape[:-1], indices.shape[1])
    return indices.reshape(shape), np.take_along_axis(rows, indices, 1).reshape(shape)


def _among_best_columns(rows: Array, count: int) -> Array:
    """Reads the scores once, as tables: none of the highest is below the peaks of that many groups of columns."""
    size, groups = rows.shape[1], GROUPS_FOR_EACH * count
    depth, left = divmod(size, width := groups * isqrt(size // groups))
    tables = rows[:, : size - left].reshape(len(rows), depth, width)
    peaks = tables.max(axis=1)
    least = np.sort(peaks.reshape(len(rows), -1, groups).max(axis=1))[:, -count, None]
    owners, columns = np.divmod(np.flatnonzero(peaks >= least), width)
    places, levels = np.divmod(np.flatnonzero(tables[owners, :, columns] >= least[owners]), depth)
    owners_of_rest, in_rest = np.divmod(np.flatnonzero(rows[:, size - left :] >= least), left or 1)
    owners = np.concatenate([owners[places], owners_of_rest])
    found = np.concatenate([levels * width + columns[places], size - left + in_rest])
    order = np.lexsort((found, -rows[owners, found], owners))
    indices: Array = found[order][np.searchsorted(owners[order], np.arange(len(rows)))[:, None] + np.arange(count)]
    return indices
