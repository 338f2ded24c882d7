"""The three laws, on checkpoints that real framework versions wrote and ran."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.running import assert_close, keras_cases, random_plans


@pytest.fixture(scope="module", params=keras_cases(), ids=lambda case: case.name)
def case(request, tmp_path_factory):
    request.param.model = request.param.convert(tmp_path_factory.mktemp("bundle"))
    request.param.bound = 2 * request.param.info["tolerance"]
    return request.param


def test_a_bundle_gives_what_its_source_gave(case):
    assert_close(case.model.predict(*case.golden("x")), case.golden("y"), case.bound)


@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
def test_any_cut_into_steps_gives_the_sources_one_long_call(case, seed):
    signature, inputs = case.model.signature, case.golden("x")
    if case.info["streams"] != "optional":
        assert signature.streams == (case.info["streams"] == "required")
    if not signature.streams:
        assert signature.why_not_streaming.startswith("layer '")
        return
    rows, frames = (inputs[0].shape[axis] for axis in (signature.inputs[0].batch_axis, signature.inputs[0].time_axis))
    plans = random_plans(np.random.default_rng(seed), rows, frames)
    assert_close(case.model.stream(inputs, plans), case.golden("y"), case.bound)


@settings(max_examples=4)
@given(rows=st.lists(st.integers(0, 2), min_size=1, max_size=5))
def test_a_row_is_answered_the_same_in_any_company(case, rows):
    def picked(tensors, arrays):
        return [array.take(rows, tensor.batch_axis) for tensor, array in zip(tensors, arrays, strict=True)]

    signature = case.model.signature
    got = case.model.predict(*picked(signature.inputs, case.golden("x")))
    assert_close(got, picked(signature.outputs, case.golden("y")), case.bound)


def test_the_graph_is_valid_fused_and_free_in_batch_and_time(case):
    model = onnx.load(case.model.folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    ops = {node.op_type for node in model.graph.node}
    assert ops & {"GRU", "LSTM", "Scan", "Loop"} <= ({"Scan"} if "float64" in case.name else {"GRU", "LSTM"})
    assert {"batch", "time"} <= {dim.dim_param for dim in model.graph.input[0].type.tensor_type.shape.dim}
    assert [value.name for value in model.graph.input] == case.model.signature.takes
    assert [value.name for value in model.graph.output] == case.model.signature.gives
