"""Reads a frozen GraphDef, and cuts out the part between the inputs and the outputs."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from gruserve.bundle import Array
from gruserve.conversion.importers.onnx.graph_runner import Source
from gruserve.conversion.importers.tensorflow_graphs.screening import (
    ancestors,
    node_name,
    refuse_cudnn,
    refuse_side_effects,
)
from gruserve.conversion.importers.tensorflow_graphs.to_onnx import first_line
from gruserve.conversion.onnx.files import MAX_BYTES
from gruserve.errors import Refusal

_NEVER_OUTPUTS = ("Const", "NoOp", "Placeholder", "PlaceholderWithDefault", "Assert", "Exit", "Switch", "Assign")
_LISTS = ("TensorListReserve", "TensorListFromTensor", "TensorArrayV", "TensorArrayScatter")


def read_message(file: Path, message: Any) -> Any:
    from google.protobuf import text_format
    from google.protobuf.message import DecodeError

    try:
        if file.stat().st_size > MAX_BYTES:
            raise Refusal(f"{file} is larger than the limit of {MAX_BYTES} bytes")
        data = file.read_bytes()
        if data[:1].isalpha() or data[:1] == b"#":
            return text_format.Parse(data.decode(), message)
        message.ParseFromString(data)
    except Refusal:
        raise
    except Exception as error:
        # Text fails to parse on any field that a later TensorFlow has added.
        found = "is damaged" if isinstance(error, DecodeError) else "can't be read"
        raise Refusal(f"{file} {found} ({first_line(error)}); copy or export it again") from error
    return message


def _tensor(file: Path, graph: Any, name: str) -> str:
    names = [node.name for node in graph.node]
    node, _, index = name.partition(":")
    if node not in names or not (index or "0").isdecimal():
        near = ", ".join(f"{match}:0" for match in get_close_matches(node, names, 5, 0))
        raise Refusal(f"{file} has no tensor {name!r} for --inputs or --outputs; the nearest names are: {near}")
    return f"{node}:{int(index or 0)}"


def _loose_ends(file: Path, graph: Any) -> list[str]:
    """The nodes that nothing reads, but for what loops and assertions leave lying about."""
    read = {node_name(name) for node in graph.node for name in node.input}
    loops = tuple(f"{node.name}/" for node in graph.node if node.op in ("While", "StatelessWhile"))
    ends = [node for node in graph.node if node.name not in read and node.op not in _NEVER_OUTPUTS]
    if names := [node.name for node in ends if not node.name.startswith(loops) and not node.op.startswith(_LISTS)]:
        return names
    raise Refusal(f"{file} has no node that looks like an output; name one with --outputs")


def cut(
    file: Path, graph: Any, inputs: Sequence[str], outputs: Sequence[str]
) -> tuple[Any, dict[str, str], dict[str, str]]:
    """The part that runs, and the tensor for each of its input and output names."""
    import tensorflow as tf

    outputs = outputs or _loose_ends(file, graph)
    taken, given = ({name: _tensor(file, graph, name) for name in names} for names in (inputs, outputs))
    part = tf.compat.v1.GraphDef(versions=graph.versions, library=graph.library, node=graph.node)
    fed = {tensor: f"fed_input_{index}" for index, tensor in enumerate(taken.values())}
    for node in (*part.node, *(node for function in part.library.function for node in function.node_def)):
        node.device = ""
        # The second would turn loops into a form that tf2onnx reads only as TensorFlow 1 wrote it.
        for hint in ("_class", "_lower_using_switch_merge"):
            node.attr.pop(hint, None)
    for node in part.node:
        node.input[:] = [fed.get(name if ":" in name else f"{name}:0", name) for name in node.input]
    for tensor, (dtype, shape) in zip(fed, _specs(file, graph, list(fed)), strict=True):
        node = part.node.add(name=fed[tensor], op="Placeholder")
        node.attr["dtype"].type = dtype.as_datatype_enum
        node.attr["shape"].shape.CopyFrom(shape.as_proto())
    nodes = ancestors(part, [*given.values(), *fed.values()])
    if variable := next((node for node in nodes if node.op in ("Variable", "VariableV2", "VarHandleOp")), None):
        raise Refusal(
            f"{file} is not frozen: it lacks the value of {variable.name!r}; freeze it, or export a SavedModel"
        )
    refuse_side_effects(file, part, nodes)
    refuse_cudnn(file, part, nodes)
    taken = {name: f"{fed[tensor]}:0" for name, tensor in taken.items()}
    for node in nodes:
        if node.op == "Placeholder" and node.name not in fed.values():
            taken[node.name] = f"{node.name}:0"
        if node.op == "Placeholder" and node.attr["dtype"].type == tf.string.as_datatype_enum:
            raise Refusal(f"{file} takes text or bytes in {node.name!r}; name a later tensor of numbers with --inputs")
    return tf.compat.v1.GraphDef(versions=graph.versions, library=graph.library, node=nodes), taken, given


def _specs(file: Path, graph: Any, tensors: list[str]) -> list[tuple[Any, Any]]:
    import tensorflow as tf

    before = tf.compat.v1.GraphDef(versions=graph.versions, library=graph.library, node=ancestors(graph, tensors))
    for node in before.node:
        node.attr.pop("_class", None)
        # Shape inference evaluates constants, so it is left with none that could be a path.
        if node.op == "ImmutableConst" or (
            node.op == "Const" and node.attr["dtype"].type == tf.string.as_datatype_enum
        ):
            node.op = "Placeholder"
            for key in set(node.attr) - {"dtype"}:
                del node.attr[key]
    try:
        with tf.Graph().as_default():
            found = tf.import_graph_def(before, return_elements=tensors, name="") if tensors else []
    except Exception as error:
        raise Refusal(
            f"{file} can't be read up to {', '.join(tensors)} ({first_line(error)}); check --inputs"
        ) from error
    return [(tensor.dtype, tensor.shape) for tensor in found]


def in_session(graph_def: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Source:
    import tensorflow as tf

    def run(arrays: list[Array]) -> list[Array]:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(graph_def, name="")
            return list(session.run(list(outputs), dict(zip(inputs, arrays, strict=True))))

    return Source(f"TensorFlow {tf.__version__}", run)
