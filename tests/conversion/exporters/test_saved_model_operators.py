"""Each operator's TensorFlow form, against onnxruntime, with the first two axes unknown when it is built."""

import numpy as np
import pytest

from gruserve.errors import Unsupported
from tests.conversion.graphs import assert_same, graph, random, run_onnx

pytestmark = pytest.mark.tensorflow

WEIGHTS = {
    "V": (4,), "M": (4, 4), "K": (6, 3, 2), "G": (6, 1, 2), "U": (3, 2, 3), "K2": (2, 1, 2, 3), "b": (6,), "c": (3,),
    "p": np.float32([0.5, 1, 2]), "half": np.float32(0.5), "one": np.int64(1), "yes": True, "ends": np.float32([0, 1]),
    "at": np.int64([[[0, -1], [2, 1], [3, 0]]] * 2), "rows": np.int64([[1, -1], [0, 0]]), "W": (1, 12, 4),
}  # fmt: skip
UNARY = (
    "Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Flatten Floor Gelu GlobalAveragePool GlobalMaxPool "
    "HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log LogSoftmax LpNormalization Mish Neg Reciprocal ReduceMax Relu "
    "Round Selu Shape Sigmoid Sign Sin Sinh Size Softmax Softplus Softsign Sqrt Swish Tan Tanh Transpose Trilu"
)
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual MatMul Max Mean Min Mul PRelu Sub Sum CastLike"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
BODIES = [
    *(f"y = {op}(x)" for op in UNARY.split()),
    *(f"y = {op}(x, V)" for op in BINARY.split()),
    *(f"y = Reduce{op}<keepdims=0>(x, {{0,-1}})" for op in REDUCTIONS.split()),
    *(f"a = Less(x, V) d = Less(x, half) n = Not(d) e = {op}(a, n) y = Where(e, x, V)" for op in ("And", "Or", "Xor")),
    *(f'y = Pad<mode="{mode}">(x, {{0,2,1,0,1,0}})' for mode in ("edge", "reflect", "wrap")),
    "y = Pad(x, {2,-1}, half, {2})",
    "n = Shape(x) pads = Concat<axis=0>(n, n) y = Pad(x, pads)",
    'y = Gelu<approximate="tanh">(x)',
    "y = ThresholdedRelu<alpha=0.2>(x)",
    "a = Cosh(x) y = Acosh(a)",
    'y = Clip(x, "", half)',
    "y = Pow(x, one)",
    "y = Mod<fmod=1>(x, V)",
    "a = Div({-7,7}, {2,-2}) m = Mod({-7,7}, {2,-2}) y = Concat<axis=0>(a, m)",
    "y = ArgMax<axis=1>(x)",
    "r = Round(x) y = ArgMin<axis=-1, keepdims=0, select_last_index=1>(r)",
    "y = CumSum<exclusive=1, reverse=1>(x, one)",
    'y = Einsum<equation="btu,uv->bvt">(x, M)',
    "f = Reshape(x, {-1,4}) y = Gemm<alpha=0.5, beta=2.0, transB=1>(f, M, V)",
    "y = MatMul(V, M)",
    "y = Dropout(x)",
    "y = BatchNormalization(x, c, c, c, p)",
    "y = InstanceNormalization(x, c, p)",
    "y = LayerNormalization(x, V, V)",
    "y = RMSNormalization(x, V)",
    "y = Reshape(x, {0,-1})",
    "u = Unsqueeze(x, {-1,1}) y = Squeeze(u, {1})",
    "y = Expand(x, {2,1,1,1})",
    "y = Tile(x, {1,2,1})",
    "y = Slice(x, {-1,1}, {-9223372036854775808,9223372036854775807}, {1,-1}, {-2,1})",
    "n = Shape<start=1, end=2>(x) y = Slice(x, {1}, n, {2})",
    "a, y = Split<axis=1, num_outputs=2>(x)",
    "a, y = Split<axis=2>(x, {1,3})",
    "y = Gather<axis=2>(x, at)",
    "y = GatherElements<axis=2>(x, at)",
    "y = GatherND(x, rows)",
    "g = GatherElements<axis=2>(x, at) n = Neg(g) y = ScatterElements<axis=2>(x, at, n)",
    'g = GatherND(x, rows) y = ScatterND<reduction="add">(x, rows, g)',
    "r = Round(x) v, y = TopK<axis=1, largest=0>(r, {2})",
    "y = OneHot<axis=1>(at, {4}, ends)",
    "r = Relu(x) y = NonZero(r)",
    "n = Size(x) y = Range(one, n, one)",
    "n = Shape(x) y = ConstantOfShape<value=int32[1] { 3 }>(n)",
    "y = Constant<value_floats=[1.5]>()",
    "y = ReverseSequence<time_axis=1, batch_axis=0>(x, {2,3})",
    "y = Conv<pads=[2,1], dilations=[2], strides=[2]>(x, K, b)",
    'y = Conv<group=3, auto_pad="SAME_LOWER">(x, G)',
    "u = Unsqueeze(x, {1}) y = Conv<pads=[1,0,0,1], strides=[2,1]>(u, K2)",
    "y = ConvTranspose<group=3, strides=[2], pads=[1,2], output_padding=[1], dilations=[2]>(x, U, b)",
    "y = MaxPool<kernel_shape=[2], pads=[1,1], strides=[2]>(x)",
    'y = AveragePool<kernel_shape=[3], auto_pad="SAME_UPPER", strides=[2]>(x)',
    "y = AveragePool<kernel_shape=[2], pads=[1,0], count_include_pad=1>(x)",
    'n = Cast<to=6>({2,0,1}) s, y = GRU<hidden_size=4, direction="reverse">(x, W, R, B, n)',
    "n = Size(x) big = Less(one, n) y = If(big) <then_branch = t () => (float a) { a = Neg(x) },"
    " else_branch = e () => (float d) { d = Abs(x) }>",
    "z, y = Loop<body = l (int64 i, bool go, float v) => (bool on, float w, float o)"
    ' { on = Less(i, one) w = Add(v, x) o = Neg(w) }>("", yes, x)',
    "z, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1], scan_input_directions=[1], body = s"
    " (float[] v, float[] f) => (float[] w, float[] o)"
    " { m = ReduceSum<keepdims=0>(f, {0}) w = Add(v, m) o = Mul(f, w) }>(V, x)",
]


def model_of(body):
    model = graph("float[A,B,4] x", "float y", body, opset=24, **WEIGHTS)
    model.graph.output[0].ClearField("type")
    return model


def on_tensorflow(model, x):
    import tensorflow as tf

    from gruserve.conversion.exporters.savedmodel.translate import translate

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        given = tf.compat.v1.placeholder(x.dtype, [None, None, 4])
        return session.run(translate(model.graph, 24, [given], {}), {given: x})


@pytest.mark.parametrize("body", BODIES)
def test_an_operator_gives_what_onnxruntime_gives(body):
    model, x = model_of(body), random(2, 3, 4)
    assert_same(on_tensorflow(model, x), run_onnx(model, x))


def test_every_operator_is_tested():
    from gruserve.conversion.exporters.savedmodel.translate import OPERATORS

    tested = {node.op_type for body in BODIES for node in model_of(body).graph.node}
    assert set(OPERATORS) - tested <= {"Identity"}


@pytest.mark.parametrize("body", ["[odd] y = Hardmax(x)", "[odd] y = MaxPool<kernel_shape=[2], ceil_mode=1>(x)"])
def test_any_other_is_refused_by_name(body):
    with pytest.raises(Unsupported, match=r"'odd'.*--format onnx"):
        on_tensorflow(model_of(body), random(2, 3, 4))
