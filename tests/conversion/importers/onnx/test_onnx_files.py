import numpy as np
import onnx
import pytest

from gruserve.conversion.importers.onnx.adapt import adapt
from gruserve.conversion.importers.onnx.sandbox import Sandbox
from gruserve.conversion.importers.request import Request
from gruserve.errors import Refusal
from tests.conversion.graphs import ENCODER, GRU, assert_same, graph, random, run_onnx


def encoder(tail="y = Identity(s)", **options):
    return graph("float[N,T,3] x", "float y", ENCODER + tail, **options)


def with_external_data(folder, location):
    model = encoder()
    tensor = model.graph.initializer[0]
    (folder / "data").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "data")
    tensor.external_data[0].value = location
    tensor.ClearField("raw_data")
    return model


def test_a_batch_major_node_is_repaired(convert):
    model = graph("float[N,T,3] x", "float y, float h", f"y, h = {GRU[:-1]}, layout=1>(x, W, R, B)")
    x = random(2, 9, 3)
    s, h = run_onnx(graph("float[N,T,3] x", "float s, float h", ENCODER), x)
    assert_same(convert(model).chunked(x), [s[:, :, None], h.transpose(1, 0, 2)])


def test_a_relu_rnn_is_not_said_to_run_on_cudnn(convert):
    body = 'y = RNN<hidden_size=4, activations=["Relu"]>(x, W, R)'
    (layer,) = convert(graph("float[T,N,3] x", "float y", body, W=(1, 4, 3), R=(1, 4, 4))).program.layers
    assert layer.why_not_cudnn == "its activations are relu"


def test_float64_runs_in_float64_and_streams(convert):
    model = graph("double[N,T,3] x", "double s", ENCODER, dtype=np.float64)
    w, r, b = (onnx.numpy_helper.to_array(tensor)[0] for tensor in model.graph.initializer[:3])
    x, h, wanted = random(2, 9, 3, dtype=np.float64), np.zeros((2, 4)), []
    for frame in x.transpose(1, 0, 2):
        seen, recalled = frame @ w.T + b[:12], h @ r.T + b[12:]
        update, reset = np.split(1 / (1 + np.exp(-seen - recalled))[:, :8], 2, 1)
        wanted.append(h := update * h + (1 - update) * np.tanh(seen[:, 8:] + reset * recalled[:, 8:]))
    converted = convert(model)
    assert_same(converted.chunked(x), [np.stack(wanted, 1)], 1e-12)
    assert "float64" in converted.program.layers[0].why_not_cudnn
    converted.assert_matches_its_reference()


@pytest.mark.parametrize("opset", [7, 11, onnx.defs.onnx_opset_version()])
def test_old_and_new_opsets_run(convert, opset):
    model = graph("float[T,N,3] x", "float y", f"ys = {GRU}(x, W, R, B) y = Relu(ys)", opset=opset)
    model.ir_version, x = onnx.IR_VERSION, random(9, 2, 3)
    converted = convert(model)
    model.ir_version, model.opset_import[0].version = 8, 17
    assert_same(converted.chunked(x), run_onnx(model, x))


def test_large_weights_come_out_whole(convert):
    model, x = encoder("y = MatMul(s, D)", D=(4, 5000)), random(2, 9, 3)
    converted = convert(model)
    assert_same(converted.chunked(x), run_onnx(model, x))
    assert converted.program.weight_count == 4 * 5000 + 36 + 48 + 24
    converted.assert_matches_its_reference()


def test_layers_say_why_they_cannot_use_cudnn(convert):
    body = f"[fast] a = {GRU}(x, W, R, B) [slow] b = GRU<hidden_size=4>(x, W, R, B) y = Add(a, b)"
    converted = convert(graph("float[T,N,3] x", "float y", body))
    fast, slow = converted.program.layers
    assert (fast.name, fast.recurrent, fast.why_not_cudnn) == ("fast", True, None)
    assert "linear_before_reset" in slow.why_not_cudnn
    assert [node.name for node in converted.model.graph.node if node.op_type == "GRU"] == ["fast/GRU", "slow/GRU"]


def test_a_cut_leaves_out_what_cannot_run(convert):
    body = "x = Neg(raw)" + ENCODER + "y = my.ops.Decode(s)"
    model, x = graph("float[N,T,3] raw", "float y", body), random(2, 9, 3)
    with pytest.raises(Refusal, match=r"Decode.*custom operator.*--outputs"):
        convert(model)
    with pytest.raises(Refusal, match=r"no tensor 'squezed'.*squeezed"):
        convert(model, outputs=("squezed",))
    assert_same(convert(model, inputs=("x",), outputs=("s",)).chunked(x), run_onnx(encoder(), x))


def test_the_digest_follows_weights_and_options_but_not_storage(convert, tmp_path):
    digest = convert(encoder()).program.digest
    renamed = with_external_data(tmp_path, "data")
    renamed.producer_name = renamed.graph.node[0].doc_string = "another"
    assert convert(renamed).program.digest == digest
    assert convert(encoder(B=random(1, 24, seed=9))).program.digest != digest
    assert convert(encoder(), outputs=("h",)).program.digest != digest


@pytest.mark.parametrize("location", ["../data", "absolute", "link"])
def test_external_data_outside_the_folder_is_not_read(sandbox, tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "data")
    model = with_external_data(tmp_path, location.replace("absolute", str(tmp_path / "data")))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(Refusal, match=r"m\.onnx.*outside the model's folder"):
        adapt(Request(folder / "m.onnx"), sandbox=sandbox)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        encoder().SerializeToString()[:300],
        encoder(W=(1, 12, 5)).SerializeToString(),
        encoder("a = Add(s, y) y = Neg(a)").SerializeToString(),
        encoder("y = Add(s, nowhere)").SerializeToString(),
        encoder("y = RandomNormalLike(s)").SerializeToString(),
        encoder("y = Expand(s, {100000,100000,1,1,1})").SerializeToString(),
        encoder(B=np.full((1, 24), np.nan, np.float32)).SerializeToString(),
        graph("string[N] x", "string y", "y = Identity(x)").SerializeToString(),
        graph("float[1,1,3] x", "float y", f"t = Slice(x, {{0}}, {{0}}) y = {GRU}(t, W, R, B)").SerializeToString(),
    ],
    ids=["empty", "cut", "shapes", "cycle", "dangling", "random", "huge", "nan", "text", "aborts"],
)
def test_a_broken_graph_is_refused_by_file_name(convert, content):
    with pytest.raises(Refusal, match=r"source\.onnx"):
        convert(content)


def test_a_graph_that_never_ends_is_refused(tmp_path):
    body = """y = Loop<body = b (int64 i, bool go, float[N] v) => (bool on, float[N] w) {
        on = Identity(go) w = Neg(v) }>("", yes, x)"""
    (file := tmp_path / "m.onnx").write_bytes(graph("float[N] x", "float y", body, yes=True).SerializeToString())
    with pytest.raises(Refusal, match=r"m\.onnx.*never to end"):
        adapt(Request(file), sandbox=Sandbox(cpu_seconds=1))


@pytest.mark.parametrize("ports", ["float", "float16"])
def test_a_float16_graph_is_computed_in_float32_and_streams(convert, ports):
    to = {"float": 1, "float16": 10}[ports]
    body = "x = Cast<to=10>(given) rows = Shape<end=1>(x) size = Concat<axis=0>({1}, rows, {4})"
    body += "start = ConstantOfShape<value=float16[1] { 0 }>(size)" + ENCODER.replace("R, B", 'R, B, "", start')
    model = graph(f"{ports}[N,T,3] given", f"{ports} y", f"{body} y = Cast<to={to}>(s)", dtype=np.float16)
    converted, x = convert(model), random(3, 9, 3, dtype=np.float16 if to == 10 else np.float32)
    assert_same(converted.chunked(x), run_onnx(graph("float[N,T,3] x", "float s", ENCODER), np.float32(x)), 3e-3)
    assert [tensor.dtype for tensor in converted.signature.inputs + converted.signature.outputs] == [x.dtype.name] * 2
    assert any("computed in float32" in warning for warning in converted.imported.warnings)


@pytest.mark.parametrize(
    ("producer", "setting", "warns"), [("pytorch", 0, True), ("pytorch", 1, False), ("tf", 0, False)]
)
def test_a_gru_that_pytorch_cannot_have_trained_is_warned_of(convert, producer, setting, warns):
    body = ENCODER if setting else ENCODER.replace(", linear_before_reset=1", "")
    model = graph("float[N,T,3] x", "float s", body)
    model.producer_name = producer
    assert any("linear_before_reset" in warning for warning in convert(model).imported.warnings) == warns
