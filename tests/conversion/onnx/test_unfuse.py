import numpy as np
import pytest

from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.onnx.edit import tidy
from gruserve.conversion.onnx.unfuse import unfuse
from tests.conversion.graphs import assert_same, graph, random, run_onnx


@pytest.mark.parametrize(("kind", "dtype", "opset"), [("float", np.float32, 17), ("double", np.float64, 11)])
@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [
        ("GRU", 3, 'direction="bidirectional", linear_before_reset=1'),
        ("GRU", 3, 'direction="reverse", clip=0.5'),
        ("GRU", 3, 'direction="bidirectional", activations=["HardSigmoid","Relu","Sigmoid","LeakyRelu"], '
         "activation_alpha=[0.3,0.1], activation_beta=[0.4]"),
        ("GRU", 3, 'activations=["Softsign","Elu"], activation_alpha=[0.7]'),
        ("GRU", 3, 'activations=["Sigmoid","Softplus"]'),
        ("GRU", 3, 'activations=["Affine","ScaledTanh"], activation_alpha=[0.1,0.9], activation_beta=[0.5,1.2]'),
        ("GRU", 3, 'activations=["Sigmoid","ThresholdedRelu"], activation_alpha=[0.2]'),
        ("LSTM", 4, 'direction="bidirectional"'),
        ("LSTM", 4, "clip=0.5, input_forget=1"),
        ("RNN", 1, 'direction="bidirectional", activations=["Relu","Tanh"]'),
    ],
)  # fmt: skip
def test_a_scan_gives_what_onnxruntimes_fused_node_gives(op, gates, settings, kind, dtype, opset):
    ways, rest = 1 + ("bidirectional" in settings), ", C, P" * (op == "LSTM")

    def fused(kind, dtype):
        return graph(
            f"{kind}[T,N,3] x, int32[N] n", f"{kind} y, {kind} h",
            f"y, h = {op}<hidden_size=4, {settings}>(x, W, R, B, n, H{rest})", opset, dtype,
            W=(ways, 4 * gates, 3), R=(ways, 4 * gates, 4), B=(ways, 8 * gates),
            H=(ways, 4, 4), C=(ways, 4, 4), P=(ways, 12),
        )  # fmt: skip

    model, x, lengths = fused(kind, dtype), random(6, 4, 3), np.int32([6, 2, 0, 1])
    unfuse(Builder.of(model), model.graph.node[0], dtype)
    tidy(model.graph)
    assert op not in {node.op_type for node in model.graph.node}
    assert_same(run_onnx(model, x.astype(dtype), lengths), run_onnx(fused("float", np.float32), x, lengths))
