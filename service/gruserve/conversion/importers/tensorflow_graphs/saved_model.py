"""Loads the serving signature of a SavedModel, once its operations have passed the screening."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gruserve.bundle import Array
from gruserve.conversion.importers.tensorflow_graphs import screening
from gruserve.conversion.importers.tensorflow_graphs.assignments import without_assignments
from gruserve.conversion.importers.tensorflow_graphs.frozen import read_message
from gruserve.conversion.importers.tensorflow_graphs.to_onnx import first_line
from gruserve.errors import Refusal

T = TypeVar("T")
_NOT_LOADED = "check that the whole folder was copied, or export it again"


@dataclass(frozen=True)
class Served:
    """inputs, outputs: the function's tensor for each name. states: the variables that a call writes to."""

    root: Any
    function: Any
    inputs: dict[str, str]
    outputs: dict[str, str]
    states: list[Any]
    saved_with: str

    def reset(self) -> None:
        import tensorflow as tf

        for variable in self.states:
            variable.assign(tf.zeros_like(variable))

    def frozen(self) -> Any:
        """A GraphDef with the variables as constants, and with zeros for the states."""
        from tf2onnx import tf_loader

        self.reset()
        inputs, outputs = list(self.inputs.values()), list(self.outputs.values())
        if not self.states:
            return tf_loader.from_function(self.function, inputs, outputs)
        # The usual way fails on an assignment, and unloads the function's loops as it does.
        graph = tf_loader.from_function(self.function, inputs, outputs, large_model=True)
        return tf_loader.fix_freezing_errors_part2(without_assignments(graph))

    def run(self, arrays: list[Array]) -> list[Array]:
        import tensorflow as tf

        self.reset()
        results = self.function(**{name: tf.constant(x) for name, x in zip(self.inputs, arrays, strict=True)})
        return [results[name].numpy() for name in self.outputs]


def files_of(folder: Path) -> list[Path]:
    graph = folder / "saved_model.pb"
    files = [graph if graph.exists() else folder / "saved_model.pbtxt", *sorted(folder.glob("variables/variables.*"))]
    for file in files:
        if not file.is_file():
            raise Refusal(f"{file} is missing; copy the whole SavedModel folder")
    return files


def load_signature(folder: Path) -> Served:
    import tensorflow as tf
    from tensorflow.core.protobuf import saved_model_pb2

    metas = read_message(files_of(folder)[0], saved_model_pb2.SavedModel()).meta_graphs
    if not metas:
        raise Refusal(f"{folder} holds no graph, so it may be cut short; copy or export it again")
    meta = min(metas, key=lambda each: list(each.meta_info_def.tags) != ["serve"])
    # TensorFlow loads the first graph with these tags, which has to be the one that was screened.
    meta = next(each for each in metas if set(each.meta_info_def.tags) == set(meta.meta_info_def.tags))
    key = _signature_key(folder, meta)
    graph = meta.graph_def
    serving = screening.ancestors(graph, (tensor.name for tensor in meta.signature_def[key].outputs.values()))
    screening.refuse_cudnn(folder, graph, serving)
    screening.refuse_side_effects(folder, graph, [*serving, *_may_run_on_loading(meta)])
    try:
        root = tf.saved_model.load(str(folder), tags=list(meta.meta_info_def.tags))
        function = root.signatures[key]
    except Exception as error:
        raise Refusal(
            f"TensorFlow {tf.__version__} can't load {folder} ({first_line(error)}); {_NOT_LOADED}"
        ) from error
    results = function.structured_outputs
    inputs = dict(zip(function._arg_keywords, (tensor.name for tensor in function.inputs), strict=False))
    outputs = dict(zip(sorted(results), (tensor.name for tensor in function.outputs), strict=False))
    saved_with = f"TensorFlow {meta.meta_info_def.tensorflow_version}".strip()
    return Served(root, function, in_natural_order(inputs), in_natural_order(outputs), _written(function), saved_with)


def in_natural_order(tensors: dict[str, T]) -> dict[str, T]:
    return dict(sorted(tensors.items(), key=lambda item: re.sub(r"\d+", lambda digits: digits[0].zfill(9), item[0])))


def _signature_key(folder: Path, meta: Any) -> str:
    keys = sorted(key for key in meta.signature_def if not key.startswith("__"))
    for usual in ("serving_default", "serve"):
        if usual in keys:
            return usual
    if len(keys) != 1:
        raise Refusal(
            f"{folder} is read as a bare graph, and has no signature 'serving_default' (it has {keys or 'none'}); "
            "save it with that signature, or give --architecture"
        )
    return str(keys[0])


def _may_run_on_loading(meta: Any) -> Iterator[Any]:
    """Everything but the saver's own reading and writing of the variables."""
    graph, saver, functions = meta.graph_def, meta.saver_def, screening.functions_of(meta.graph_def)
    if meta.HasField("object_graph_def"):
        # TensorFlow 2 restores through the object graph, and can call only the functions that this names.
        objects = meta.object_graph_def.nodes
        names = {name for each in objects for name in each.function.concrete_functions}
        names |= {each.bare_concrete_function.concrete_function_name for each in objects}
        yield from (node for name in names & functions.keys() for node in functions[name].node_def)
        return
    starts = [name for collection in meta.collection_def.values() for name in collection.node_list.value]
    if "__saved_model_init_op" in meta.signature_def:
        starts += [tensor.name for tensor in meta.signature_def["__saved_model_init_op"].outputs.values()]
    yield from screening.ancestors(graph, starts)
    filename = screening.node_name(saver.filename_tensor_name)
    for node in screening.ancestors(graph, [saver.restore_op_name]):
        if node.op != "RestoreV2" or [screening.node_name(name) for name in node.input[:1]] != [filename]:
            yield node


def _written(function: Any) -> list[Any]:
    graph = function.graph.as_graph_def()
    handles = _written_handles(graph.node, screening.functions_of(graph))
    captured = [outer for outer, inner in function.graph.captures if inner.op.name in handles]
    return [variable for variable in function.variables if any(variable.handle is handle for handle in captured)]


def _written_handles(nodes: Iterable[Any], functions: dict[str, Any]) -> set[str]:
    written = set()
    for node in nodes:
        if re.match("Assign.*VariableOp|Resource(Scatter|StridedSliceAssign)", node.op):
            written.add(screening.node_name(node.input[0]))
        for name in functions.keys() & screening.called_by(node):
            callee = functions[name]
            inside = _written_handles(callee.node_def, {key: each for key, each in functions.items() if key != name})
            passed = [given for given in node.input if not given.startswith("^")]
            # A branch takes all of the node's inputs but the first.
            pairs = zip(reversed(callee.signature.input_arg), reversed(passed), strict=False)
            written |= {screening.node_name(given) for argument, given in pairs if argument.name in inside}
    return written
