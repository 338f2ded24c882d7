import numpy as np
import pytest

from gruserve.errors import Refusal
from tests.conversion.graphs import ENCODER, GRU, assert_same, graph, random, run_onnx

CHANNELS_FIRST = ENCODER + "c = Transpose<perm=[0,2,1]>(s)\n"
SCORES = ENCODER + "scores = MatMul(s, A)\n"
# The same recurrent nodes on z, which has a frame for every second one of x.
STRIDED = "first = Transpose<perm=[0,2,1]>(x) few = Conv<strides=[2]>(first, F) z = Transpose<perm=[0,2,1]>(few)\n"
BEHIND_A_STRIDE = STRIDED + ENCODER.replace("(x)", "(z)")
OWN_CELL = """
    t = Transpose<perm=[1,0,2]>(z)
    size = Shape(z)
    rows = Slice(size, {0}, {1})
    shape = Concat<axis=0>(rows, {3})
    start = Expand(half, shape)
"""
STEP = "mixed = Mul(before, frame) after = Cos(mixed) shown = Identity(after)"
WEIGHTS = {
    "A": (4, 1),
    "F": (3, 3, 3),
    "G": (2, 1, 2, 2),
    "half": np.float32(0.5),
    "K": (2, 4, 3),
    "P": (400, 4),
    "last": np.int64(-1),
    "one": np.int64(1),
    "zero": np.int64(0),
}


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
        CHANNELS_FIRST + "valid = Conv(c, K) y = MaxPool<kernel_shape=[2], strides=[2]>(valid)",
        CHANNELS_FIRST + "y = Conv<pads=[4,0], strides=[3]>(c, K)",
        CHANNELS_FIRST + "few = AveragePool<kernel_shape=[3], strides=[2]>(c) y = Conv<pads=[2,0]>(few, K)",
        CHANNELS_FIRST + "y = GlobalMaxPool(c)",
        ENCODER + "image = Unsqueeze(s, {1}) y = Conv<pads=[0,1,0,1], strides=[2,1]>(image, G)",
        ENCODER + "new = Slice(s, {1}, {9999999999}, {1}) old = Slice(s, {0}, {-1}, {1}) y = Sub(new, old)",
        ENCODER + "y = Gather<axis=1>(s, zero)",
        ENCODER + "y = ReduceMin<axes=[0,3]>(ys)",
        BEHIND_A_STRIDE + "y = Identity(h)",
        BEHIND_A_STRIDE + "y = Slice(s, {-1,1}, {9999999999,3}, {1,2})",
        BEHIND_A_STRIDE + "y = ReduceMean<axes=[1], keepdims=0>(s)",
        BEHIND_A_STRIDE + "n = Shape<start=1, end=2>(s) m = Cast<to=1>(n) sum = ReduceSum(s, {1}) y = Div(sum, m)",
        BEHIND_A_STRIDE + "size = Shape(s) flat = Reshape(s, {-1,4}) each = Softmax(flat) y = Reshape(each, size)",
        BEHIND_A_STRIDE + "e = MatMul(s, A) w = Softmax<axis=1>(e) each = Mul(w, s) y = ReduceSum(each, {1})",
        SCORES + "row = Transpose<perm=[0,2,1]>(scores) w = Softmax(row) y = MatMul(w, s)",
        SCORES + 'w = Softmax<axis=1>(scores) y = Einsum<equation="bth,btu->buh">(w, s)',
        SCORES
        + """peak = ReduceMax<axes=[1]>(scores) less = Sub(scores, peak) e = Exp(less) total = ReduceSum(e, {1})
            w = Div(e, total) each = Mul(s, w) y = ReduceMean<axes=[1]>(each)""",
        STRIDED
        + OWN_CELL
        + f"""end, y = Scan<num_scan_inputs=1, body=b (float[N,3] before, float[N,3] frame) =>
            (float[N,3] after, float[N,3] shown) {{ {STEP} }}>(start, t)""",
    ],
)
def test_windows_and_pools_stream_with_each_row_in_its_own_phase(convert, body):
    model, x = graph("float[N,T,3] x", "float y", body, **WEIGHTS), random(3, 20, 3)
    assert_same(convert(model).out_of_step(x), run_onnx(model, x))


@pytest.mark.parametrize(
    ("empty", "add", "finish"),
    [
        ("SequenceEmpty<dtype=1>()", "SequenceInsert(so_far, after)", "ConcatFromSequence<axis=1, new_axis=1>(all)"),
        ("Sub(z, z)", "ScatterND(so_far, places, column)", "Identity(all)"),
    ],
    ids=["appended", "assigned"],
)
def test_a_scripted_loop_over_any_cell_streams(convert, empty, add, finish):
    kind = "seq(float[])" if "Sequence" in empty else "float[]"
    body = f"""{STRIDED} {OWN_CELL} frames = Gather(size, one) empty = {empty}
        count = Gather(size, zero) each = Range(zero, count, one) row = Unsqueeze(each, {{1,2}})
        end, all = Loop<body=b (int64 i, bool go, float[] before, {kind} so_far)
                => (bool on, float[] after, {kind} more) {{
            on = Identity(go) frame = Gather<axis=1>(z, i) {STEP}
            like = Shape(row) at = Expand(i, like) places = Concat<axis=2>(row, at)
            column = Reshape(after, {{-1,1,3}}) more = {add}
        }}>(frames, yes, start, empty)
        y = {finish}"""
    model, x = graph("float[N,T,3] x", "float y", body, yes=np.True_, **WEIGHTS), random(3, 20, 3)

    assert_same(convert(model).out_of_step(x), run_onnx(model, x))


def test_attention_survives_huge_and_masked_scores(convert):
    body = """huge = Mul(scores, scale) first = Slice(x, {0}, {1}, {2}) is_real = Less(first, half)
        masked = Where(is_real, huge, never) w = Softmax<axis=1>(masked) each = Mul(w, s) y = ReduceSum(each, {1})"""
    weights = WEIGHTS | {"scale": np.float32(300), "never": np.float32(-1e30)}
    model, x = graph("float[N,T,3] x", "float y", SCORES + body, **weights), random(3, 20, 3)
    x[0, :7, 0] = 1
    assert_same(convert(model).out_of_step(x), run_onnx(model, x), 1e-4)


@pytest.mark.parametrize(
    ("declared", "front"),
    [
        ("N,T", "column = Unsqueeze(pcm, {2}) z = STFT(column, two, window) x = ReduceL2<axes=[3], keepdims=0>(z)"),
        ("N,T", "x = Reshape(pcm, {0,-1,3})"),
        ("N,21", "x = Gather<axis=1>(pcm, places)"),
    ],
)
def test_raw_samples_stream_in_chunks_of_any_size(convert, declared, front):
    weights = {"two": np.int64(2), "window": (4,), "places": np.arange(0, 19, 2)[:, None] + np.arange(3)}
    model, pcm = graph(f"float[{declared}] pcm", "float s", front + ENCODER, **weights), random(3, 21)
    converted = convert(model)
    assert converted.shapes == [("batch", "time"), ("batch", "time", 4)]
    assert_same(converted.out_of_step(pcm), run_onnx(model, pcm))
    converted.assert_matches_its_reference()


def test_states_keep_the_names_the_order_and_the_meaning_that_stored_sessions_have(convert):
    body = ENCODER.replace("W, R, B", 'W, R, B, "", start') + "c = Transpose<perm=[0,2,1]>(s)\n"
    body += "padded = Pad(c, {0,0,3,0,0,0}) once = Conv(padded, K) y = Conv(once, J)"
    model = graph("float[1,T,3] x", "float y, float c", body, start=(1, 1, 4), K=(2, 4, 3), J=(2, 2, 2))
    converted, x = convert(model), random(1, 9, 3)
    state = converted.signature.state
    assert [(t.name, t.dtype, t.shape[1:]) for t in state] == [
        ("history0", "float32", (4, 3)),
        ("gru0_h", "float32", (4,)),
        ("started", "float32", (1,)),
    ]
    after = converted.run({"x": x} | {t.name: np.zeros((1, *t.shape[1:]), t.dtype) for t in state})
    frames = run_onnx(model, x)[1]
    assert_same([after[f"{t.name}_next"] for t in state], [frames[..., -3:], frames[..., -1], [[1]]])


@pytest.mark.parametrize(
    "body",
    [
        ENCODER + "[culprit] y = ReduceProd<axes=[1]>(s)",
        ENCODER + "mean = ReduceMean<axes=[1]>(s) [culprit] y = Sub(s, mean)",
        ENCODER + "[culprit] w = Softmax<axis=1>(s) squared = Mul(w, w) y = ReduceSum(squared, {1})",
        ENCODER + "[culprit] y = Slice(s, {-3}, {9999999999}, {1})",
        ENCODER + "[culprit] y = Softmax<axis=1>(s)",
        ENCODER + "[culprit] y = CumSum(s, one)",
        ENCODER + "end = Transpose<perm=[1,0,2]>(h) [culprit] y = Add(s, end)",
        ENCODER + "n = Shape<start=1, end=2>(x) at = Slice(P, {0}, n) [culprit] y = Add(s, at)",
        ENCODER + "n = Shape<start=1, end=2>(x) count = Cast<to=1>(n) [culprit] y = Div(s, count)",
        ENCODER + '[culprit] y = Einsum<equation="btu,bsu->btu">(s, s)',
        ENCODER + f'[culprit] y = {GRU}(t, W, R, B, "", h)',
        CHANNELS_FIRST + "[culprit] y = Conv<pads=[1,1]>(c, K)",
        CHANNELS_FIRST + '[culprit] padded = Pad<mode="edge">(c, {0,0,2,0,0,0}) y = Conv(padded, K)',
        CHANNELS_FIRST + "[culprit] y = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>(c)",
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
