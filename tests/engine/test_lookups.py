"""Ids out of range are refused before the graph runs, so that it doesn't matter what a device would make of them."""

import numpy as np
import onnx
import pytest

from gruserve import convert_checkpoint
from gruserve.bundle import Signature, Tensor
from gruserve.engine.lookups import Lookups
from gruserve.engine.model import load_model
from gruserve.errors import BadInput
from tests.conversion.graphs import ENCODER, GRU, assert_same, graph
from tests.support.paths import ROOT

COLUMN = "column = Gather<axis=2>(x, first) ids = Cast<to=7>(column) "
SEQUENCE = Tensor("x", "float32", ("batch", "time", 3))
LENGTHS = Tensor("n", "int32", ("batch",))
IN_A_SCAN = """y = Scan<num_scan_inputs=1, body=row(int64[T] some) => (float[T,3] found) { found = Gather(E, some) }>"""


@pytest.fixture
def lookups(tmp_path):
    def lookups(body, *inputs, state=()):
        inputs = inputs or (SEQUENCE,)
        declared = [f"{t.dtype.replace('float32', 'float')}[{','.join(map(str, t.shape))}] {t.name}" for t in inputs]
        declared += [f"int64[batch,1] {t.name}" for t in state]
        model = graph(", ".join(declared), "float y", body, E=(9, 3), first=np.int64(0), one=np.int64(1))
        onnx.save(model, tmp_path / "model.onnx")
        return Lookups(tmp_path / "model.onnx", Signature(inputs, (), state))

    return lookups


def passes(lookups, **feeds):
    """With a device that answers anything."""
    try:
        return lookups.guard(lambda feeds: ["answered"])(feeds) == ["answered"]
    except BadInput as error:
        assert error.details["tensor"] in feeds
        return False


def with_id(value, frames=4):
    x = np.full((2, frames, 3), [2, -50, 50], "float32")
    x[1, -1, 0] = value
    return x


@pytest.mark.parametrize(
    ("body", "lowest", "highest"),
    [
        (COLUMN + "y = Gather(E, ids)", 0, 8),
        (COLUMN + "y = Gather<axis=1>(E, ids)", 0, 2),
        (COLUMN + "turned = Transpose(E) y = Gather<axis=-1>(turned, ids)", 0, 8),
        (COLUMN + "later = Add(ids, one) y = Gather(E, later)", -10, 7),
        (COLUMN + "tuples = Unsqueeze(ids, {2}) y = GatherND(E, tuples)", 0, 8),
        (COLUMN + "places = Unsqueeze(ids, {2}) y = GatherElements<axis=1>(x, places)", -4, 3),
        (COLUMN + "tuples = Unsqueeze(ids, {2}) y = GatherND<batch_dims=1>(x, tuples)", -4, 3),
    ],
)
def test_ids_that_are_computed_from_an_input_are_held_to_their_table(lookups, body, lowest, highest):
    found = lookups(body)
    verdicts = [passes(found, x=with_id(value)) for value in (lowest - 1, lowest, highest, highest + 1, 1e12)]
    assert verdicts == [False, True, True, False, False]


def test_ids_may_come_from_a_node_whose_body_reads_other_values(lookups):
    branch = "g() => (int64[B,T] same, float[B,T,3] other) { same = Identity(ids) other = Neg(doubled) }"
    choice = f"picked, spare = If<then_branch={branch}, else_branch={branch}>(always)"
    found = lookups(COLUMN + f"doubled = Add(x, x) always = Less(first, one) {choice} y = Gather(E, picked)")
    assert [passes(found, x=with_id(value)) for value in (8, 9)] == [True, False]


def test_a_table_of_positions_bounds_the_length(lookups):
    found = lookups("shape = Shape(x) n = Gather(shape, one) places = Range(first, n, one) y = Gather(E, places)")
    assert [passes(found, x=with_id(0, frames)) for frames in (9, 10)] == [True, False]


def test_ids_in_a_state_are_checked_too(lookups):
    found = lookups("y = Gather(E, seen)", state=(Tensor("seen", "int64", ("batch", 1)),))
    assert [passes(found, x=with_id(0), seen=np.int64([[0], [seen]])) for seen in (8, 9)] == [True, False]


@pytest.mark.parametrize("lengths", ["m = Identity(n)", "m, order = TopK(n, {2})"])
def test_lengths_are_held_to_the_frames(lookups, lengths):
    found = lookups(f"{lengths} t = Transpose<perm=[1,0,2]>(x) y = {GRU}(t, W, R, B, m)", SEQUENCE, LENGTHS)
    assert [passes(found, x=with_id(0), n=np.int32([1, n])) for n in (-1, 4, 5)] == [False, True, False]


@pytest.mark.parametrize("body", ["y = Gather(E, ids)", IN_A_SCAN + "(ids)"])
def test_an_input_with_a_vocabulary_costs_nothing_more(lookups, body):
    found = lookups(body, Tensor("ids", "int64", ("batch", "time"), vocabulary=9))
    assert found.guard(print) is print and not found.unchecked


def test_a_vocabulary_does_not_vouch_for_a_smaller_table(lookups):
    found = lookups("y = Gather(E, ids)", Tensor("ids", "int64", ("batch", "time"), vocabulary=10))
    assert not passes(found, ids=np.int64([[9]]))


@pytest.mark.parametrize(
    "body",
    [
        COLUMN + IN_A_SCAN + "(ids)",
        ENCODER + "y = Gather<axis=1>(s, n)",
        ENCODER + "best = ArgMax<axis=2>(s) y = Gather(E, best)",
    ],
)
def test_what_cannot_be_checked_beforehand_is_named(lookups, body):
    assert len(lookups(body, SEQUENCE, LENGTHS).unchecked) == 1


@pytest.mark.tensorflow
def test_a_keras_model_with_ids_in_one_column_converts_and_refuses_those_outside(tmp_path):
    import keras

    x = keras.Input((None, 3), name="x")
    source = keras.Model(x, keras.layers.GRU(4, name="y")(keras.layers.Embedding(9, 2)(x[:, :, 0])))
    source.save(tmp_path / "model.keras")
    model = load_model("new", convert_checkpoint(tmp_path / "model.keras", tmp_path / "bundle").folder)
    assert_same(model.run({"x": with_id(8)} | model.zero_state(2))[:1], [source(with_id(8))])
    assert_refuses_what_is_outside(model, "x")


def test_a_bundle_of_the_first_release_refuses_an_id_in_one_column():
    assert_refuses_what_is_outside(load_model("old", ROOT / "tests/system/release/stored/bundle-1-ids"), "mixed")


def assert_refuses_what_is_outside(model, name):
    assert np.isfinite(model.run({name: with_id(8)} | model.zero_state(2))[0]).all()
    for outside in (-1, 9):
        with pytest.raises(BadInput, match=f"input '{name}' leads to an id outside its table.* 0 to 8"):
            model.run({name: with_id(outside)} | model.zero_state(2))
