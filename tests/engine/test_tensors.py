"""Every dtype and rank, from JSON into a batch and back."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gruserve.api import replies
from gruserve.bundle import Tensor
from gruserve.engine.tensors import STRUCT_CODES, TensorReader
from gruserve.errors import BadInput, TooLarge
from gruserve.sessions.packing import Packings

SHAPES = [("batch",), ("batch", "time"), ("time", "batch", 2), (2, "time", "batch"), ("batch", "time", "any", 1)]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=2),
    max_leaves=8,
)


@st.composite
def tensors_with_rows(draw):
    tensors, rows = [], [{}, {}]
    for name in "abc"[: draw(st.integers(1, 3))]:
        tensor = Tensor(name, draw(st.sampled_from(list(STRUCT_CODES))), draw(st.sampled_from(SHAPES)))
        shape = [axis if isinstance(axis, int) else draw(st.integers(1, 3)) for axis in tensor.shape if axis != "batch"]
        elements = arrays.from_dtype(np.dtype(tensor.dtype), allow_nan=False, allow_infinity=False)
        tensors.append(tensor)
        for row in rows:
            row[name] = draw(arrays.arrays(tensor.dtype, tuple(shape), elements=elements))
    return tensors, rows


@settings(max_examples=150)
@given(tensors_with_rows())
def test_values_survive_json_packing_and_batching_exactly(case):
    tensors, rows = case
    packings, packed = Packings(tensors), []
    for row in rows:
        sent = json.loads(replies.dumps(row))
        packing, data = packings.pack(
            {t.name: TensorReader("input", t, batched=False).read(sent[t.name]) for t in tensors}
        )
        packed.append(data)
    batch = packings.tagged(packing.tag).stack(packed)
    for tensor in tensors:
        wanted = np.stack([row[tensor.name] for row in rows], tensor.batch_axis)
        np.testing.assert_array_equal(batch[tensor.name], wanted, strict=True)
    assert packings.unstack(batch, 2) == ([packing] * 2, packed)
    assert json.loads(replies.dumps(packing.unpack(data))) == sent


@settings(max_examples=300)
@given(json_values, st.sampled_from(["bool", "int8", "float16", "complex64"]), st.sampled_from(SHAPES[:3]))
def test_any_json_is_read_as_it_stands_or_refused(value, dtype, shape):
    try:
        array = TensorReader("input", Tensor("x", dtype, shape), batched=False).read(value)
    except (BadInput, TooLarge) as error:
        assert "'x'" in str(error)
    else:
        assert np.asarray(value).dtype.kind in ("b" if dtype == "bool" else "iufO")
        np.testing.assert_allclose(json.loads(replies.dumps(array)), np.asarray(value, float), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "array"),
    [
        ("int32", np.array([1.5])),
        ("int32", np.array([2**40])),
        ("uint8", np.array([-1])),
        ("float32", np.array([1e39])),
        ("float32", np.array([1j])),
        ("float32", np.array(["1"])),
        ("float32", np.array([True])),
    ],
    ids=str,
)
def test_an_array_is_never_changed_by_a_cast(dtype, array):
    with pytest.raises(BadInput, match="'x'"):
        TensorReader("input", Tensor("x", dtype, ("time",)), batched=False).read(array)
