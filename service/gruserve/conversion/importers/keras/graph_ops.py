"""TensorFlow 2.0 to 2.3 saved a function in a model as a graph node. This turns it back into the call that made it."""

from typing import Any

from gruserve.conversion.graph.calls import signals_in
from gruserve.conversion.graph.saved import SavedLayer
from gruserve.errors import Unsupported

_FUNCTIONS = {
    "AddV2": "add", "BiasAdd": "add", "Sub": "subtract", "Mul": "multiply", "Neg": "negative", "ReverseV2": "reverse",
    "BatchMatMulV2": "matmul", "SelectV2": "where", "Pack": "stack", "ConcatV2": "concat", "StridedSlice": "getitem",
    "SplitV": "split", "Unpack": "unstack", "BatchMatMul": "matmul",
}  # fmt: skip
_ATTRIBUTES = {
    "keep_dims": "keepdims", "squeeze_dims": "axis", "adj_x": "transpose_a", "adj_y": "transpose_b", "DstT": "dtype",
}  # fmt: skip
_DTYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_INT32": "int32", "DT_INT64": "int64", "DT_BOOL": "bool"}
_INFERRED = (
    "T", "N", "TI", "Tidx", "Tdim", "Tlen", "Tperm", "Tshape", "Tmultiples", "Tpaddings", "Index", "SrcT",
    "incompatible_shape_error",
)  # fmt: skip


def as_function_call(layer: SavedLayer, args: tuple[Any, ...]) -> tuple[SavedLayer, tuple[Any, ...], dict[str, Any]]:
    node = layer.config["node_def"]
    operands: list[Any] = list(signals_in(args))
    for position, constant in sorted((int(key), value) for key, value in layer.config.get("constants", {}).items()):
        operands.insert(position, constant)
    attributes = {
        _ATTRIBUTES.get(key, key): _value(value)
        for key, value in node.get("attr", {}).items()
        if key not in _INFERRED and not key.startswith("_")
    }
    match node["op"]:
        case "ConcatV2":
            operands = [operands[:-1], operands[-1]]
        case "Pack":
            operands = [operands]
        case "StridedSlice":
            operands, attributes = [operands[0], _key(operands[1:], attributes)], {}
        case "Split":
            operands, attributes = [operands[1], attributes["num_split"], operands[0]], {}
        case "SplitV":
            del attributes["num_split"]
        case "Unpack":
            operands = [operands[0], None, attributes.pop("axis", 0)]
        case "Reverse" | "Select":
            raise Unsupported(f"the graph op {node['op']} has no op in gruserve")
    function = SavedLayer("TFOpLambda", layer.name, {"function": _FUNCTIONS.get(node["op"], node["op"])})
    return function, tuple(operands), attributes


def _value(attribute: dict[str, Any]) -> Any:
    ((kind, value),) = attribute.items()
    if kind == "list":
        return [int(item) for item in value.get("i", [])] or None
    return int(value) if kind == "i" else _DTYPES.get(value, value) if kind == "type" else value


def _key(bounds: list[Any], masks: dict[str, int]) -> list[Any]:
    parts: list[Any] = []
    for position, (begin, end, stride) in enumerate(zip(*bounds, strict=True)):
        flagged = {name.removesuffix("_mask") for name, bits in masks.items() if bits >> position & 1}
        if flagged & {"ellipsis", "new_axis"}:
            parts.append(... if "ellipsis" in flagged else None)
        elif "shrink_axis" in flagged:
            parts.append(begin)
        else:
            parts.append(slice(None if "begin" in flagged else begin, None if "end" in flagged else end, stride))
    return parts
