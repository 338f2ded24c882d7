import numpy as np
import pytest

from gruserve.bundle import Signature, Tensor
from gruserve.bundle.closeness import difference
from gruserve.bundle.laws import Runs

X = np.arange(24.0).reshape(8, 3)
INPUTS = (Tensor("x", "float64", ("time", "batch")),)
OUTPUTS = (Tensor("sums", "float64", ("time", "batch")), Tensor("total", "float64", ("batch",)))
SIGNATURE = Signature(INPUTS, OUTPUTS, (Tensor("sum", "float64", ("batch", 1)),))


def summing(feeds):
    sums = feeds["sum"].T + feeds["x"].cumsum(0)
    return [sums, sums[-1], sums[-1:].T]


def forgetful(feeds):
    return summing(feeds | {"sum": 0 * feeds["sum"]})


def mixing_rows(feeds):
    return summing(feeds | {"x": feeds["x"][:, ::-1]})


@pytest.mark.parametrize(
    ("run", "broken"),
    [(summing, []), (forgetful, ["in chunks against whole"]), (mixing_rows, ["row by row against batched"])],
)
def test_each_law_catches_its_own_fault(run, broken):
    runs = Runs(SIGNATURE, run)
    assert [name for name, law in runs.laws().items() if difference(law([X]), runs.whole([X]))] == broken


def test_each_step_gives_all_that_has_come_so_far():
    steps = list(Runs(SIGNATURE, summing).stepwise([X], [2, -1, 50]))
    assert [len(x) for (x,), _ in steps] == [2, 7, 8]
    assert not any(difference(outputs, [x.cumsum(0), x.sum(0)]) for (x,), outputs in steps)


def test_only_the_laws_that_apply_are_run():
    assert not Runs(Signature((Tensor("x", "float64", (3,)),), OUTPUTS, (), "no time axis"), summing).laws()
