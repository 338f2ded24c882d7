"""Small bundles made by hand, with a plain NumPy GRU as the source of their numbers."""

import hashlib

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gruserve.bundle import Layer, Manifest, Origin, Signature, Tensor, write_manifest

FEATURES = 3
UNITS = 4
SIGNATURE = Signature(
    inputs=(Tensor("x", "float32", ("batch", "time", FEATURES)),),
    outputs=(Tensor("y", "float32", ("batch", "time", UNITS)),),
    state=(Tensor("h", "float32", ("batch", UNITS)),),
)


def weights(seed):
    rng = np.random.default_rng(seed)
    shapes = {"W": (1, 3 * UNITS, FEATURES), "R": (1, 3 * UNITS, UNITS), "B": (1, 6 * UNITS)}
    return {name: rng.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}


def frames(rows=2, length=5, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, length, FEATURES)).astype("float32")


def evaluate(seed, x, h=None):
    kernel, recurrent, bias = (array[0].astype("float64") for array in weights(seed).values())
    h = np.zeros((len(x), UNITS)) if h is None else h
    sequence = []
    for frame in x.swapaxes(0, 1):
        xz, xr, xh = np.split(frame @ kernel.T + bias[: 3 * UNITS], 3, axis=1)
        hz, hr, hh = np.split(h @ recurrent.T + bias[3 * UNITS :], 3, axis=1)
        z, r = 1 / (1 + np.exp(-xz - hz)), 1 / (1 + np.exp(-xr - hr))
        h = z * h + (1 - z) * np.tanh(xh + r * hh)
        sequence.append(h)
    return np.stack(sequence, axis=1)


def graph(seed):
    nodes = [
        helper.make_node("Transpose", ["x"], ["by_time"], perm=[1, 0, 2]),
        helper.make_node("Unsqueeze", ["h", "first"], ["h0"]),
        helper.make_node(
            "GRU",
            ["by_time", "W", "R", "B", "", "h0"],
            ["all", "last"],
            "gru/GRU",
            hidden_size=UNITS,
            linear_before_reset=1,
        ),
        helper.make_node("Squeeze", ["all", "second"], ["squeezed"]),
        helper.make_node("Transpose", ["squeezed"], ["y"], perm=[1, 0, 2]),
        helper.make_node("Squeeze", ["last", "first"], ["h_next"]),
    ]
    constants = weights(seed) | {"first": np.array([0]), "second": np.array([1])}
    shapes = {tensor.name: tensor.shape for tensor in SIGNATURE.inputs + SIGNATURE.outputs + SIGNATURE.state}
    takes, gives = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shapes[name.removesuffix("_next")]) for name in names]
        for names in (SIGNATURE.takes, SIGNATURE.gives)
    )
    body = helper.make_graph(nodes, "gru", takes, gives, [numpy_helper.from_array(v, k) for k, v in constants.items()])
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def version(seed):
    return hashlib.sha256(str(seed).encode()).hexdigest()[:16]


def write_bundle(folder, seed=0, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(graph(seed))
    np.savez(folder / "probes.npz", in0=frames(), out0=evaluate(seed, frames()).astype("float32"))
    fields = {
        "format_version": 1,
        "version": version(seed),
        "origin": Origin("ONNX", "a test"),
        "signature": SIGNATURE,
        "layers": (Layer("gru", "GRU", recurrent=True),),
        "weight_count": sum(array.size for array in weights(seed).values()),
        "tolerance": 2e-5,
    }
    write_manifest(folder, Manifest(**fields | changes))
    return folder


def assert_answers_as(model, seed):
    x = frames(3, 4, seed=9)
    y, _ = model.run({"x": x} | model.zero_state(3))
    np.testing.assert_allclose(y, evaluate(seed, x), atol=2e-5)
