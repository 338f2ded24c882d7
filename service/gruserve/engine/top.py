"""The highest scores along an array's last axis."""

import numpy as np

from gruserve.bundle import Array

BLOCK = 256


def top_of(scores: Array, count: int) -> tuple[Array, Array]:
    """Their indices and their values, the highest first, and the lower index first on a tie. None may be NaN."""
    rows = scores.reshape(-1, scores.shape[-1])
    ranked = rows if rows.dtype.kind == "f" else rows.astype(np.float64)
    if rows.shape[1] > 2 * count * BLOCK:
        indices = _among_best_blocks(ranked, count)
    else:
        indices = np.argsort(-ranked, axis=1, kind="stable")[:, :count]
    shape = (*scores.shape[:-1], indices.shape[1])
    return indices.reshape(shape), np.take_along_axis(rows, indices, 1).reshape(shape)


def _among_best_blocks(rows: Array, count: int) -> Array:
    """Reads the scores once: none of the highest is below the peaks of that many blocks."""
    width = rows.shape[1]
    peaks = np.maximum.reduceat(rows, np.arange(0, width, BLOCK), axis=1)
    least = np.partition(peaks, -count, axis=1)[:, -count]
    owners, blocks = np.nonzero(peaks >= least[:, None])
    # The last block may be a short one, so it is read from further back.
    starts = np.minimum(blocks * BLOCK, width - BLOCK)
    read = np.lib.stride_tricks.sliding_window_view(rows, BLOCK, axis=1)[owners, starts]
    places, offsets = np.divmod(np.flatnonzero(read >= least[owners, None]), BLOCK)
    is_own = starts[places] + offsets >= blocks[places] * BLOCK
    owners, columns = owners[places][is_own], (starts[places] + offsets)[is_own]
    in_order = columns[np.lexsort((columns, -rows[owners, columns], owners))]
    indices: Array = in_order[np.searchsorted(owners, np.arange(len(rows)))[:, None] + np.arange(count)]
    return indices
