"""Which classes Keras itself ships, and which weights each keeps in a file."""

import re
from typing import Any

from gruserve.bundle import Array
from gruserve.conversion.graph.saved import SavedLayer, every_layer, parts_of

MODELS = frozenset({"Sequential", "Model", "Functional"})
WRAPPERS = frozenset({"Bidirectional", "TimeDistributed", "RNN", "StackedRNNCells"})
RECURRENT = frozenset({"GRU", "LSTM", "SimpleRNN", "CuDNNGRU", "CuDNNLSTM"})
OP_LAYERS = frozenset({"TFOpLambda", "SlicingOpLambda", "InstanceMethod", "InstanceProperty", "ClassMethod"})
CELLS = frozenset({"GRUCell", "LSTMCell", "SimpleRNNCell"})

_WEIGHTLESS = re.compile(
    r"(Global)?(Max|Average)Pooling[123]D|Adaptive(Max|Average)Pooling[123]D|(Cropping|ZeroPadding|UpSampling)[123]D"
    r"|SpatialDropout[123]D|(Alpha|Gaussian)?Dropout|GaussianNoise|ActivityRegularization|InputLayer|Identity"
    r"|Activation|ELU|ReLU|LeakyReLU|ThresholdedReLU|Softmax|Flatten|Reshape|Permute|RepeatVector|Masking|Lambda"
    r"|Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate|Dot|Merge|UnitNormalization|Rescaling|Resizing"
    r"|TFOpLambda|SlicingOpLambda|TensorFlowOpLayer|InstanceMethod|InstanceProperty|ClassMethod|AddLoss|AddMetric"
    r"|CenterCrop|CategoryEncoding|Discretization|Hashing|HashedCrossing|MelSpectrogram"
    r"|Random(Brightness|Contrast|Crop|Flip|Height|Rotation|Translation|Width|Zoom)"
)
_KERNEL_AND_BIAS = re.compile(
    r"Dense|TimeDistributedDense|(Atrous)?Conv(olution)?[123]D(Transpose)?|Deconvolution2D|DepthwiseConv[12]D"
    r"|LocallyConnected[12]D"
)
_OTHERS = re.compile(
    r"Embedding|PReLU|(Additive|MultiHead|GroupQuery|GroupedQuery)?Attention|EinsumDense|ConvLSTM[123]D"
    r"|SeparableConv(olution)?[12]D|(Batch|SyncBatch|Layer|Group|Spectral|RMS)?Normalization(V[12])?|STFTSpectrogram"
    r"|TextVectorization|StringLookup|IntegerLookup|Highway|MaxoutDense|SReLU|ParametricSoftplus"
)
# Users wrote layers of these names before Keras did. Old files record no module, so only a key tells them apart.
_STOCK_KEYS = {
    "Attention": "use_scale",
    "AdditiveAttention": "use_scale",
    "MultiHeadAttention": "key_dim",
    "LayerNormalization": "axis",
    "Normalization": "axis",
}


def is_stock(class_name: str, config: dict[str, Any]) -> bool:
    if class_name in _STOCK_KEYS:
        return _STOCK_KEYS[class_name] in config
    patterns = (_WEIGHTLESS, _KERNEL_AND_BIAS, _OTHERS)
    return class_name in MODELS | WRAPPERS | RECURRENT | CELLS or any(p.fullmatch(class_name) for p in patterns)


def is_container(layer: SavedLayer) -> bool:
    return layer.network is not None or bool(layer.inner)


def weight_names(layer: SavedLayer) -> tuple[list[str], list[str]] | None:
    """The attributes that hold a layer's own trainable weights, and its statistics. None if we can't know them."""
    name, config = layer.class_name, layer.config
    if layer.custom:
        return None
    if layer.operation or is_container(layer) or _WEIGHTLESS.fullmatch(name):
        return [], []
    bias = ["bias"] if config.get("use_bias", config.get("bias", True)) else []
    affine = [weight for weight, key in (("gamma", "scale"), ("beta", "center")) if config.get(key, True)]
    if name in RECURRENT | CELLS:
        return ["kernel", "recurrent_kernel", *bias], []
    if config.get("lora_rank") or config.get("renorm") or config.get("rms_scaling"):
        return None
    if _KERNEL_AND_BIAS.fullmatch(name):
        return ["depthwise_kernel" if name.startswith("Depthwise") else "kernel", *bias], []
    if name.startswith("SeparableConv"):
        return ["depthwise_kernel", "pointwise_kernel", *bias], []
    if "BatchNormalization" in name:
        return affine, ["moving_mean", "moving_variance"]
    if name == "Normalization":
        return [], (["mean", "variance", "count"] if config.get("mean") is None else [])
    score = ["concat_score_weight"] if config.get("score_mode") == "concat" else []
    scale = ["scale"] if config.get("use_scale") else []
    trainable = {
        "Embedding": ["embeddings"],
        "PReLU": ["alpha"],
        "LayerNormalization": affine,
        "GroupNormalization": affine,
        "RMSNormalization": ["scale"],
        "Attention": scale + score,
        "AdditiveAttention": scale,
        "TextVectorization": [] if config.get("output_mode") == "int" else None,
    }.get(name)
    return None if trainable is None else (trainable, [])


def may_have_weights(layer: SavedLayer) -> bool | None:
    """None if that hangs on a layer that we don't know."""
    if is_container(layer):
        answers = [may_have_weights(part) for part in parts_of(layer)]
        return True if True in answers else None if None in answers else False
    names = weight_names(layer)
    return None if names is None else any(names)


def is_code(layer: SavedLayer) -> bool:
    return layer.custom or layer.class_name == "Lambda"


def needs_code(layer: SavedLayer) -> str:
    """The refusal for a layer that exists only as code."""
    if layer.custom:
        problem, key = "is not a stock Keras layer", layer.class_name.rpartition(">")[2]
    else:
        problem, key = "is stored as Python code, which is never run", layer.name
    return (
        f"layer {layer.name!r} ({layer.class_name}) {problem}; give --custom-objects FILE.py that defines "
        f"CUSTOM_OBJECTS = {{{key!r}: its {'class' if layer.custom else 'function'}}}"
    )


def weights_in(layer: SavedLayer) -> tuple[Array, ...]:
    return tuple(weight for part in every_layer([layer]) for weight in part.weights)


def title(layer: SavedLayer) -> str:
    return f"layer {layer.name!r} ({layer.class_name})"
