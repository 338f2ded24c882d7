"""The one measure of how far two answers are apart."""

from collections.abc import Sequence

import numpy as np

from gruserve.bundle import Array

FLOAT32_BOUND = 2e-5
HALF_BOUND = 1e-2


def difference(got: Sequence[Array], expected: Sequence[Array], *, by_largest: bool = False) -> float:
    """The largest |got - expected| / (1 + |expected|). It is infinite unless shapes, NaNs and infinities match.

    by_largest: divides by each array's largest value instead, if that is above 1. This allows for sums that are taken
    in another order, whose rounding follows their terms and not their result.
    """
    if [np.shape(x) for x in got] != [np.shape(x) for x in expected]:
        return float("inf")
    largest = 0.0
    for x, given in zip(got, expected, strict=True):
        want = np.asarray(given, np.result_type(given, np.float64))
        finite = np.isfinite(want)
        if not np.array_equal(np.asarray(x, np.result_type(x, np.float64))[~finite], want[~finite], equal_nan=True):
            return float("inf")
        sizes = np.abs(want[finite])
        errors = np.abs(np.asarray(x)[finite] - want[finite]) / (sizes.max(initial=1) if by_largest else 1 + sizes)
        largest = max(largest, float(np.nan_to_num(errors.max(initial=0), nan=np.inf, posinf=np.inf)))
    return largest
