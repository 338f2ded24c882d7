import numpy as np
import pytest

from gruserve.errors import Refusal
from tests.conversion.graphs import ENCODER, GRU, assert_same, graph, random, run_onnx

CHANNELS_FIRST = ENCODER + "c = Transpose<perm=[0,2,1]>(s)\n"
WEIGHTS = {"K": (2, 4, 3), "P": (400, 4), "last": np.int64(-1), "one": np.int64(1), "zero": np.int64(0)}


@pytest.mark.parametrize(
    "body",
    [
        ENCODER + "y = Gather<axis=1>(s, last)",
        ENCODER + "y = Slice(s, {-1}, {9999999999}, {1})",
        ENCODER + 'y = Einsum<equation="btu,pu->btp">(s, P)',
        CHANNELS_FIRST + "y = Conv<pads=[4,0], dilations=[2]>(c, K)",
        CHANNELS_FIRST + "padded = Pad(c, {0,0,2,0,0,0}) y = Conv(padded, K)",
        CHANNELS_FIRST + "both = Conv<pads=[2,2]>(c, K) y = Slice(both, {0}, {-2}, {2})",
    ],
)
def test_causal_graphs_stream(convert, body):
    model, x = graph("float[N,T,3] x", "float y", body, **WEIGHTS), random(2, 9, 3)
    assert_same(convert(model).chunked(x), run_onnx(model, x))


@pytest.mark.parametrize(
    "body",
    [
        ENCODER + "[culprit] y = ReduceMax<axes=[1]>(s)",
        ENCODER + "[culprit] y = Softmax<axis=1>(s)",
        ENCODER + "[culprit] y = CumSum(s, one)",
        ENCODER + "[culprit] y = Gather<axis=1>(s, zero)",
        ENCODER + "end = Transpose<perm=[1,0,2]>(h) [culprit] y = Add(s, end)",
        ENCODER + "n = Shape<start=1, end=2>(x) at = Slice(P, {0}, n) [culprit] y = Add(s, at)",
        ENCODER + "n = Shape<start=1, end=2>(x) count = Cast<to=1>(n) [culprit] y = Div(s, count)",
        ENCODER + '[culprit] y = Einsum<equation="btu,bsu->btu">(s, s)',
        ENCODER + f'[culprit] y = {GRU}(t, W, R, B, "", h)',
        CHANNELS_FIRST + "[culprit] y = Conv<pads=[1,1]>(c, K)",
        CHANNELS_FIRST + "[culprit] y = Conv(c, K)",
        CHANNELS_FIRST + "[culprit] y = MaxPool<kernel_shape=[2], strides=[2]>(c)",
        '[culprit] y = GRU<hidden_size=4, direction="reverse">(x, W, R, B)',
    ],
)
def test_the_node_that_prevents_streaming_is_named(convert, body):
    model, x = graph("float[N,T,3] x", "float y", body, **WEIGHTS), random(6, 6, 3)
    converted = convert(model)
    assert "'culprit'" in converted.signature.why_not_streaming
    assert not converted.signature.state
    assert_same(converted.whole(x), run_onnx(model, x))


def test_lengths_as_an_input_batch_but_do_not_stream(convert):
    model = graph("float[T,N,3] x, int32[N] lengths", "float y", f"ys, y = {GRU}(x, W, R, B, lengths)")
    converted, arrays = convert(model), [random(5, 3, 3), np.int32([5, 0, 3])]
    assert converted.signature.batches
    assert "sequence_lens" in converted.signature.why_not_streaming
    assert_same(converted.whole(*arrays), run_onnx(model, *arrays))
    converted.assert_matches_its_reference()


def test_an_lstm_carries_both_states_from_a_given_start(convert):
    body = 'y, h, c = LSTM<hidden_size=4>(x, W, R, B, "", start, start)'
    model = graph("float[T,N,3] x, float[1,N,4] start", "float y, float c", body, W=(1, 16, 3), R=(1, 16, 4), B=(1, 32))
    arrays = [random(9, 2, 3), random(1, 2, 4)]
    assert_same(convert(model).chunked(*arrays), run_onnx(model, *arrays))


def test_a_node_that_runs_once_per_band_keeps_a_state_for_each(convert):
    body = f"t = Transpose<perm=[1,0,2,3]>(x) bands = Reshape(t, {{0,-1,3}}) ys, h = {GRU}(bands, W, R, B)"
    model = graph("float[N,T,2,3] x", "float y", body + " y = Reshape(h, {-1,8})")
    converted, x = convert(model), random(4, 9, 2, 3)
    assert [tensor.shape for tensor in converted.signature.state] == [("batch", 2, 4)]
    assert_same(converted.chunked(x), run_onnx(model, x))


def cell(frame, state):
    body = f'ys, after = {GRU}(t, W, R, B, "", before) y = Reshape(ys, {{-1,4}})'
    return graph(f"float[{frame}] x, float[{state}] before", "float y, float after", "t = Reshape(x, {1,-1,3})" + body)


@pytest.mark.parametrize(("frame", "state"), [("1,3", "1,1,4"), ("N,3", "1,N,4"), ("2,3", "1,2,4")])
def test_a_graph_of_one_frame_streams_any_number_once_its_state_is_named(convert, frame, state):
    converted, x = convert(cell(frame, state), state_pairs=(("before", "after"),)), random(5, 9, 3)
    assert converted.shapes == [("batch", "time", 3), ("batch", "time", 4)]
    assert [tensor.name for tensor in converted.signature.state] == ["before"]
    assert_same(converted.chunked(x), run_onnx(graph("float[N,T,3] x", "float s", ENCODER), x))
    converted.assert_matches_its_reference()


def test_a_graph_that_cannot_batch_streams_row_by_row(convert):
    body = "mean = ReduceMean<keepdims=0>(x) total = Add(before, mean) after = Identity(total) y = Mul(x, total)"
    model = graph("float[1,4,1,2] x, float[1] before", "float y, float after", body)
    converted, x = convert(model, state_pairs=(("before", "after"),)), random(3, 4, 9, 2)
    assert converted.shapes[0] == ("batch", 4, "time", 2)
    assert_same(converted.chunked(x), [x * x.mean((1, 3), keepdims=True).cumsum(2)])
    converted.assert_matches_its_reference()


def test_a_graph_of_free_length_keeps_its_fused_node_when_its_state_is_named(convert):
    model = graph("float[T,N,3] x, float[1,N,4] a", "float y, float b", f'y, b = {GRU}(x, W, R, B, "", a)')
    converted, x = convert(model, state_pairs=(("a", "b"),)), random(9, 2, 3)
    assert "GRU" in {node.op_type for node in converted.model.graph.node}
    assert_same(converted.chunked(x), run_onnx(model, x, np.zeros((1, 2, 4), np.float32))[:1])
    converted.assert_matches_its_reference()


def test_unnamed_pairs_are_suggested(convert):
    assert "--state before=after" in convert(cell("1,3", "1,1,4")).signature.why_not_streaming


@pytest.mark.parametrize(
    ("pair", "message"), [(("befor", "after"), "'befor'.*'before'"), (("before", "y"), "one fixed shape")]
)
def test_wrong_pairs_are_refused(convert, pair, message):
    with pytest.raises(Refusal, match=message):
        convert(cell("1,3", "1,1,4"), state_pairs=(pair,))


def test_pairs_that_leave_a_state_out_are_refused(convert):
    body = f'first, b = {GRU}(x, W, R, B, "", a) y = {GRU}(x, W, R, B)'
    with pytest.raises(Refusal, match="name every pair"):
        convert(graph("float[T,N,3] x, float[1,N,4] a", "float y, float b", body), state_pairs=(("a", "b"),))
