import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from gruserve import convert_checkpoint
from tests.conversion.graphs import assert_same, graph, random, run_onnx

# Exports by Keras 3.16 and tf2onnx 1.17, with Keras's outputs, and the release's state after four frames.
LOOPS = Path(__file__).with_name("loops")
RELEASED = json.loads((LOOPS / "released.json").read_text())
WEIGHTS = {"K": (3, 12), "U": (4, 12), "bias": (12,), "recurrent_bias": (12,), "one": np.float32(1)}
CELL = """
    projected# = Gemm(frame#, K, bias)
    xz#, xr#, xn# = Split<axis=1>(projected#)
    recalled# = Gemm(before#, U, recurrent_bias)
    hz#, hr#, hn# = Split<axis=1>(recalled#)
    sz# = Add(xz#, hz#) z# = Sigmoid(sz#)
    sr# = Add(xr#, hr#) r# = Sigmoid(sr#)
    reset# = Mul(r#, hn#) sn# = Add(xn#, reset#) n# = Tanh(sn#)
    renewed# = Sub(one, z#) new# = Mul(renewed#, n#) old# = Mul(z#, before#) h# = Add(new#, old#)
"""
START = "rows = Shape<end=1>(x) size = Concat<axis=0>(rows, {4}) start = ConstantOfShape(size)"


def recurrent_nodes(converted):
    return [node.op_type for node in converted.model.graph.node if node.op_type in ("GRU", "LSTM", "Scan", "Loop")]


def scan(after="Identity(h)", **weights):
    body = f"""{START} t = Transpose<perm=[1,0,2]>(x)
        last, ys = Scan<num_scan_inputs=1, body=step (float[N,4] before, float[N,3] frame) =>
                (float[N,4] after, float[N,4] out) {{
            {CELL.replace("#", "")} after = {after} out = Identity(after)
        }}>(start, t)
        y = Transpose<perm=[1,0,2]>(ys)"""
    return graph("float[N,T,3] x", "float y", body, **WEIGHTS, **weights)


def loop(rounds, index="i", **weights):
    body = f"""{START} length = Shape<start=1, end=2>(x) frames = Squeeze(length) rounds = {rounds}
        last, ys = Loop<body=step (int64 i, bool go, float[N,4] before) => (bool on, float[N,4] h, float[N,4] out) {{
            on = Identity(go) half = Div(i, two) frame = Gather<axis=1>(x, {index})
            {CELL.replace("#", "")} out = Identity(h)
        }}>(rounds, "", start)
        y = Transpose<perm=[1,0,2]>(ys)"""
    return graph("float[N,T,3] x", "float y", body, two=np.int64(2), **WEIGHTS, **weights)


def unrolled(length, shape, odd_frame=None):
    steps = [
        f"frame{t} = Gather<axis=1>(x, at{t}) before{t} = Identity({f'h{t - 1}' if t else 'start'})"
        + CELL.replace("#", str(t)).replace("Tanh", "Softsign" if t == odd_frame else "Tanh")
        + f"y{t} = Unsqueeze(h{t}, {{1}})\n"
        for t in range(length)
    ]
    body = f"{START} {' '.join(steps)} y = Concat<axis=1>({', '.join(f'y{t}' for t in range(length))})"
    return graph(f"float[{shape}] x", "float y", body, **WEIGHTS, **{f"at{t}": np.int64(t) for t in range(length)})


@pytest.mark.parametrize("name", RELEASED)
def test_a_loop_is_fused_and_goes_on_from_the_state_that_the_release_stored(convert, name):
    converted, released = convert((LOOPS / f"{name}.onnx").read_bytes()), RELEASED[name]
    signature = converted.signature
    with np.load(LOOPS / f"{name}.npz") as stored:
        inputs, outputs, state = ([stored[key] for key in stored if key.startswith(s)] for s in ("x", "y", "state"))
    assert set(recurrent_nodes(converted)) <= {"GRU", "LSTM"}
    assert {layer.kind for layer in converted.program.layers if layer.recurrent} <= {"GRU", "LSTM"}
    for side in ("inputs", "outputs", "state"):
        assert [" ".join(map(str, [t.name, t.dtype, *t.shape])) for t in getattr(signature, side)] == released[side]

    def step(frames, before):
        feeds = {t.name: x[:, frames] if t.time_axis else x for t, x in zip(signature.inputs, inputs, strict=True)}
        results = list(
            converted.run(feeds | dict(zip((t.name for t in signature.state), before, strict=True))).values()
        )
        return results[: len(outputs)], results[len(outputs) :]

    assert_same(step(slice(4), map(np.zeros_like, state))[1], state)
    assert_same(step(slice(4, None), state)[0], [y[:, 4:] if y.ndim == 3 else y for y in outputs])


def test_a_fused_loop_keeps_its_released_version(tmp_path):
    name = "keras3-masked-embedding"
    assert convert_checkpoint(LOOPS / f"{name}.onnx", tmp_path / "bundle").version == RELEASED[name]["version"]


@pytest.mark.parametrize("model", [scan(), loop("Identity(frames)")], ids=["scan", "loop"])
def test_the_fused_node_has_the_very_weights_of_the_loop(convert, model):
    converted, x = convert(model), random(3, 9, 3)
    assert_same(converted.chunked(x), run_onnx(model, x))
    (node,) = (node for node in converted.model.graph.node if node.op_type == "GRU")
    own, given = (
        {t.name: numpy_helper.to_array(t) for t in each.graph.initializer} for each in (converted.model, model)
    )
    assert np.array_equal(own[node.input[1]][0].T, given["K"])
    assert np.array_equal(own[node.input[2]][0].T, given["U"])


@pytest.mark.parametrize(
    "model",
    [
        scan("Min(h, limit)", limit=np.float32(50)),
        scan("Mul(h, leak)", leak=np.float32(0.999)),
        scan("Where(rare, before, h)", rare=np.array([[1, 0, 0, 0]], bool)),
        loop("Min(frames, most)", most=np.int64(100)),
        loop("Identity(frames)", index="half"),
    ],
    ids=["clipped", "leaky", "one unit stuck", "stops after 100 frames", "reads each frame twice"],
)
def test_what_is_nearly_a_gru_is_not_fused(convert, model):
    converted, x = convert(model), random(2, 120, 3)
    assert "GRU" not in recurrent_nodes(converted)
    assert_same(converted.whole(x), run_onnx(model, x))


def test_a_masked_loop_streams_behind_a_strided_window(convert):
    model = onnx.load(LOOPS / "tf2onnx-masked-gru-and-lstm.onnx")
    window = graph(
        "float[N,T,4] raw",
        "float[N,S,4] x",
        "c = Transpose<perm=[0,2,1]>(raw) w = Conv<strides=[2]>(c, K) x = Transpose<perm=[0,2,1]>(w)",
        K=(4, 4, 3),
    ).graph
    model.graph.initializer.extend(window.initializer)
    model.graph.input[0].CopyFrom(window.input[0])
    for node in reversed(window.node):
        model.graph.node.insert(0, node)
    converted, x = convert(model), random(3, 21, 4)
    x[0, :7] = x[1, 8:15] = 0
    assert recurrent_nodes(converted) == ["GRU", "LSTM"]
    assert_same(converted.out_of_step(x), run_onnx(model, x))


@pytest.mark.parametrize("length", [3, 4, 12])
def test_unrolled_frames_are_fused_and_take_any_length(convert, length):
    converted, x = convert(unrolled(length, f"N,{length},3")), random(3, 17, 3)
    assert recurrent_nodes(converted) == ["GRU"]
    assert_same(converted.chunked(x), run_onnx(unrolled(17, "N,17,3"), x))


@pytest.mark.parametrize(
    ("model", "frames"),
    [(unrolled(6, "N,6,3", odd_frame=frame), 6) for frame in (0, 4, 5)] + [(unrolled(6, "N,T,3"), 9)],
    ids=["another first frame", "another later frame", "another last frame", "only the first frames are read"],
)
def test_frames_that_are_not_all_alike_stay_unrolled(convert, model, frames):
    converted, x = convert(model), random(2, frames, 3)
    assert not recurrent_nodes(converted)
    assert_same(converted.whole(x), run_onnx(model, x))


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "nodes"), [("stack", ["GRU", "LSTM"]), ("by hand", ["GRU"]), ("other", ["Scan"])])
def test_a_python_loop_over_cells_is_rolled_up(convert, tmp_path, kind, nodes):
    import torch
    from torch import nn

    class Looped(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.lstm, self.head = nn.GRUCell(3, 4), nn.LSTMCell(4, 4), nn.Linear(4, 2)
            self.update, self.reset, self.new = (nn.Linear(7, 4) for _ in range(3))
            self.start = nn.Parameter(torch.randn(1, 4))

        def forward(self, x):
            h, memory, outputs = self.start.expand(x.shape[0], 4), None, []
            for frame in x.unbind(1):
                both = torch.cat([frame, h], 1)
                if kind == "stack":
                    memory = self.lstm((h := self.gru(frame, h)).relu(), memory)
                elif kind == "by hand":
                    new = self.new(torch.cat([frame, self.reset(both).sigmoid() * h], 1)).tanh()
                    h = h + self.update(both).sigmoid() * (new - h)
                else:
                    h = self.new(both).sin() + h / 2
                outputs.append(self.head(memory[0] if memory else h))
            return torch.stack(outputs, 1)

    torch.manual_seed(0)
    module, x = Looped(), random(3, 11, 3)
    torch.onnx.export(module, (torch.zeros(1, 5, 3),), tmp_path / "looped.onnx", dynamo=False)
    converted = convert((tmp_path / "looped.onnx").read_bytes())
    assert recurrent_nodes(converted) == nodes
    assert_same(converted.chunked(x), [module(torch.from_numpy(x)).detach().numpy()])
