import json

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.conversion.graphs import ENCODER, GRU, assert_same, golden, graph, random, run_onnx
from tests.support.paths import CHECKPOINTS

CASES = sorted(file.parent.name for file in CHECKPOINTS.glob("*/model.onnx"))


@pytest.mark.parametrize("case", CASES)
def test_exported_graphs_give_their_frameworks_numbers_on_free_axes(convert, case):
    converted = convert((CHECKPOINTS / case / "model.onnx").read_bytes())
    inputs, outputs = golden(case)
    assert_same(converted.whole(*inputs), outputs)
    assert {"batch", "time"} <= set(converted.shapes[0])
    converted.assert_matches_its_reference()
    if json.loads((CHECKPOINTS / case / "case.json").read_text())["streams"] == "refused":
        assert "backwards" in converted.signature.why_not_streaming
    else:
        assert_same(converted.chunked(*inputs), outputs)


@pytest.mark.parametrize("declared", ["1,6,3", "2,6,3", "6,6,3", "N,T,3"])
def test_sizes_that_only_the_example_fixed_are_freed(convert, declared):
    rows = 2 if declared[0] == "N" else int(declared[0])
    body = f"""
        t = Transpose<perm=[1,0,2]>(x)
        ys = {GRU}(t, W, R, B, "", start)
        flat = Reshape(ys, {{-1,4}})
        dense = MatMul(flat, D)
        back = Reshape(dense, {{6,{rows},2}})
        y = Transpose<perm=[1,0,2]>(back)
    """
    start = random(1, 1, 4)
    converted = convert(graph(f"float[{declared}] x", "float y", body, start=start.repeat(rows, 1), D=(4, 2)))
    assert converted.shapes == [("batch", "time", 3), ("batch", "time", 2)]
    free = body.replace(f"6,{rows},2", "9,5,2")
    x = random(5, 9, 3)
    wanted = run_onnx(graph("float[5,9,3] x", "float y", free, start=start.repeat(5, 1), D=(4, 2)), x)
    assert_same(converted.chunked(x), wanted)
    converted.assert_matches_its_reference()
    (warning,) = converted.imported.warnings
    assert "exported at 6 frames" in warning and "`window = 6`" in warning


def test_a_length_that_was_free_all_along_gets_no_warning(convert):
    assert not convert(graph("float[1,T,3] x", "float s", ENCODER)).imported.warnings


def test_a_head_that_flattens_one_row_with_its_frames_takes_any_number_of_both(convert):
    body = f"t = Reshape(x, {{6,1,3}}) ys = {GRU}(t, W, R, B) flat = Reshape(ys, {{-1,4}}) d = MatMul(flat, D)"
    model, x = graph("float[1,6,3] x", "float y", body + " y = Reshape(d, {1,6,2})", D=(4, 2)), random(3, 9, 3)
    wanted = run_onnx(graph("float[N,T,3] x", "float y", ENCODER + "y = MatMul(s, D)", D=(4, 2)), x)
    assert_same(convert(model).out_of_step(x), wanted)


def test_a_learnt_start_of_one_row_serves_every_row(convert):
    model = graph("float[N,T,3] x", "float s", ENCODER.replace("W, R, B", 'W, R, B, "", start'), start=(1, 1, 4))
    converted, x = convert(model), random(3, 9, 3)
    assert_same(converted.out_of_step(x), [np.concatenate([run_onnx(model, row[None])[0] for row in x])])


def test_a_transpose_that_was_folded_into_a_reshape_is_restored(convert):
    body = f"t = Reshape(x, {{6,1,3}}) ys = {GRU}(t, W, R, B) y = Reshape(ys, {{1,6,4}})"
    x = random(3, 9, 3)
    wanted = run_onnx(graph("float[N,T,3] x", "float s", ENCODER), x)
    assert_same(convert(graph("float[1,6,3] x", "float y", body)).chunked(x), wanted)


@pytest.mark.parametrize(
    ("tail", "culprit"),
    [
        ("[pick] y = Gather<axis=1>(s, {5})", "pick"),
        ("[window] y = Slice(s, {0}, {6}, {1})", "window"),
        ("total = ReduceSum(s, {1}) [mean] y = Div(total, six)", "mean"),
        ("c = Transpose<perm=[0,2,1]>(s) [pool] y = AveragePool<kernel_shape=[6]>(c)", "pool"),
        ("flat = Flatten(s) y = MatMul(flat, D)", "6 frames"),
    ],
)
def test_a_length_that_a_node_relies_on_stays_fixed(convert, tail, culprit):
    converted = convert(graph("float[N,6,3] x", "float y", ENCODER + tail, six=np.float32(6), D=(24, 2)))
    assert converted.shapes[0] == ("batch", 6, 3)
    assert converted.signature.inputs[0].frame_axis == 1
    assert culprit in converted.signature.why_not_streaming


@pytest.mark.parametrize(
    "tail",
    [
        "mean = ReduceMean<axes=[0]>(s) y = Sub(s, mean)",
        "y = Softmax<axis=0>(s)",
        "y = Slice(s, {-1}, {-9999999999}, {0}, {-1})",
        "top = ReduceMax(x) big = Greater(top, limit) zero = Sub(s, s) y = Where(big, zero, s)",
    ],
)
def test_a_graph_that_mixes_rows_is_never_batched(convert, tail):
    model = graph("float[N,T,3] x", "float y", ENCODER + tail, limit=np.float32(1000))
    converted = convert(model)
    assert not converted.signature.batches
    assert not converted.signature.streams
    assert "runs alone" in converted.imported.warnings[0]
    assert_same(converted.whole(x := random(4, 5, 3)), run_onnx(model, x))


def test_a_graph_made_for_one_row_is_run_once_for_each(convert):
    model = graph("float[1,T,3] x", "float y", ENCODER + "mean = ReduceMean(s) y = Sub(s, mean)")
    converted, x = convert(model), random(3, 5, 3)
    assert converted.signature.batches
    assert_same(converted.whole(x), [np.concatenate([run_onnx(model, row[None])[0] for row in x])])


def test_separate_sequences_get_separate_clocks(convert):
    body = f"a, ha = {GRU}(x, W, R, B) b, hb = {GRU}(z, W, R, B) y = Add(ha, hb)"
    model = graph("float[T,N,3] x, float[U,M,3] z", "float y", body)
    converted, arrays = convert(model), [random(5, 2, 3), random(8, 2, 3)]
    assert len({tensor.clock for tensor in converted.signature.inputs}) == 2
    assert_same(converted.whole(*arrays), run_onnx(model, *arrays))


def test_the_shortest_sequence_is_found_even_where_a_shorter_one_aborts_onnxruntime(convert):
    body = f"cropped = Slice(x, {{3}}, {{9999999999}}, {{0}}) ys, y = {GRU}(cropped, W, R, B)"
    converted = convert(graph("float[T,N,3] x", "float y", body))
    assert converted.signature.inputs[0].min_frames == 4


@pytest.mark.parametrize(
    ("tail", "frames"),
    [("n = Shape<start=1, end=2>(x) at = Slice(P, {0}, n) y = Add(s, at)", 9), ("y = Reshape(s, {0,-1,28})", 21)],
)
def test_a_free_length_with_a_limit_or_a_stride_stays_free(convert, tail, frames):
    model, x = graph("float[N,T,3] x", "float y", ENCODER + tail, P=(9, 4)), random(2, frames, 3)
    converted = convert(model)
    assert converted.shapes[0] == ("batch", "time", 3)
    assert_same(converted.whole(x), run_onnx(model, x))
    converted.assert_matches_its_reference()


def test_a_sequence_that_comes_out_empty_fails_instead_of_aborting(convert):
    body = f"end = ReduceMax(n) cropped = Slice(x, {{0}}, end, {{0}}) ys, y = {GRU}(cropped, W, R, B)"
    converted = convert(graph("float[T,N,3] x, int64[N] n", "float y", body))
    with pytest.raises(Exception, match="Reshape"):
        converted.whole(random(5, 2, 3), np.int64([0, 0]))


def test_token_ids_get_the_size_of_the_smallest_table(convert):
    body = "ids = Cast<to=7>(tokens) a = Gather(E, ids) b = Gather(F, ids) x = Add(a, b)" + ENCODER
    converted = convert(graph("float[N,T] tokens", "float s", body, E=(11, 3), F=(9, 3)))
    assert converted.signature.inputs[0].vocabulary == 9


def test_a_negative_id_in_one_column_fails_instead_of_wrapping(convert):
    body = "column = Gather<axis=2>(mixed, first) ids = Cast<to=7>(column) x = Gather(E, ids)" + ENCODER
    model = graph("float[N,T,2] mixed", "float s", body, E=(9, 3), first=np.int64(0))
    converted, x = convert(model), np.float32([[[8, -5], [2, 0.5]]])
    assert_same(converted.whole(x), run_onnx(model, x))
    converted.assert_matches_its_reference()
    with pytest.raises(InvalidArgument):
        converted.whole(-x)
