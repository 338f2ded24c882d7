import numpy as np
import pytest
from numpy import inf, nan

from gruserve.bundle.closeness import difference


@pytest.mark.parametrize(
    ("got", "expected", "found"),
    [
        ([0.5, 3], [0, 3], 0.5),
        ([0, 5], [0, 3], 0.5),
        ([1j], [0j], 1),
        ([True], [False], 1),
        (np.uint8([0]), np.uint8([3]), 0.75),
        (2.0, 1.0, 0.5),
        ([], [], 0),
        ([nan, inf, 2], [nan, inf, 1], 0.5),
        ([nan], [1], inf),
        ([1], [nan], inf),
        ([inf], [1], inf),
        ([-inf], [inf], inf),
        ([[1]], [1], inf),
    ],
)
def test_a_difference_is_absolute_plus_relative(got, expected, found):
    same = np.ones(2)
    assert difference([np.asarray(got), same], [np.asarray(expected), same]) == found


def test_a_difference_by_the_largest_value_is_never_magnified():
    assert difference([np.array([1, 100, inf])], [np.array([0, 100, inf])], by_largest=True) == 0.01
    assert difference([np.array([0.5])], [np.array([0.25])], by_largest=True) == 0.25
