"""Reads a TensorFlow Lite file, screens it, and has tf2onnx translate it."""

import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from gruserve.bundle import Array, Origin
from gruserve.conversion.frameworks import Framework, require
from gruserve.conversion.importers.onnx.graph_runner import Source
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.tensorflow_graphs.saved_model import in_natural_order
from gruserve.conversion.importers.tensorflow_graphs.screening import refuse_side_effects
from gruserve.conversion.importers.tensorflow_graphs.tflite_nodes import LSTM, mend
from gruserve.conversion.importers.tensorflow_graphs.to_onnx import (
    OPSET,
    digest_files,
    first_line,
    import_model,
    translated,
)
from gruserve.conversion.onnx.files import MAX_BYTES
from gruserve.conversion.onnx.runtime import open_session
from gruserve.errors import Refusal

_WAY_OUT = "give the Keras model or SavedModel that it was made from"
_FLEX = "Flex"
_LSTM_STATE_SLOTS = (18, 19)


def import_tflite(request: Request) -> Imported:
    file = request.source
    if request.architecture or request.custom_objects or request.inputs or request.outputs:
        raise Refusal(
            f"{file} is a TensorFlow Lite model, which is converted whole; "
            "drop --architecture, --custom-objects, --inputs and --outputs"
        )
    require(Framework.TENSORFLOW, f"reading the TensorFlow Lite model {file}")
    lite = _Lite(file)
    lite.screen()
    lite.refuse_quantised()
    notes = lite.drop_cell_clips()
    inputs, outputs = lite.ports()
    content, has_flex = lite.packed(), any(kind.startswith(_FLEX) for kind, _, _ in lite.operators())
    lite.drop_lstm_states()
    model = translated(lambda: _to_onnx(lite.packed()), str(file), _WAY_OUT)
    names = [{name: lite.name(lite.main, index) for name, index in side.items()} for side in (inputs, outputs)]
    source = _as_translated(model, *names) if has_flex else _interpreted(content, inputs, outputs)
    origin = Origin("TensorFlow Lite", f"schema version {lite.model.version}")
    return import_model(request, model, names[0], names[1], origin, digest_files([file]), source, notes)


class _Lite:
    def __init__(self, file: Path) -> None:
        from tensorflow.lite.python import schema_py_generated as schema
        from tensorflow.lite.tools import flatbuffer_utils

        self._file = file
        self._builtins = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
        if file.stat().st_size > MAX_BYTES:
            raise Refusal(f"{file} is larger than the limit of {MAX_BYTES} bytes")
        try:
            self.model = flatbuffer_utils.read_model_from_bytearray(bytearray(file.read_bytes()))
            self.main = self.model.subgraphs[0]
            for _, graph, operator in self.operators():
                self._title("", graph, operator)
        except Exception as error:
            raise Refusal(f"{file} is damaged ({first_line(error)}); copy or export it again") from error

    def operators(self) -> Iterator[tuple[str, Any, Any]]:
        """Each with its kind and its subgraph."""
        for graph in self.model.subgraphs:
            for operator in graph.operators or ():
                code = self.model.operatorCodes[operator.opcodeIndex]
                number = max(code.builtinCode, code.deprecatedBuiltinCode)
                kind = self._builtins.get(number, f"operator {number}")
                yield code.customCode.decode() if kind == "CUSTOM" else kind, graph, operator

    def name(self, graph: Any, index: int) -> str:
        return str((graph.tensors[index].name or b"").decode(errors="replace"))

    def _title(self, kind: str, graph: Any, operator: Any) -> str:
        first = next(iter(() if operator.outputs is None else operator.outputs), None)
        return f"node {'' if first is None else self.name(graph, first)!r} ({kind})"

    def packed(self) -> bytes:
        from tensorflow.lite.tools import flatbuffer_utils

        return bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))

    def screen(self) -> None:
        """A Flex operator is one of TensorFlow's. It is named three times, and each reader goes by another."""
        import tensorflow as tf
        from tf2onnx.flexbuffers import read_flexbuffer

        graph = tf.compat.v1.GraphDef()
        for kind, subgraph, operator in self.operators():
            title = self._title(kind, subgraph, operator)
            if kind.startswith(_FLEX):
                try:
                    op, definition = read_flexbuffer(bytes(operator.customOptions), decode_strings=False)
                    node = tf.compat.v1.NodeDef.FromString(definition)
                    ops = kind.removeprefix(_FLEX), op.decode(), node.op
                except Exception as error:
                    raise Refusal(f"{self._file}: the settings of {title} can't be read; export it again") from error
                graph.node.extend(tf.compat.v1.NodeDef(name=node.name, op=each) for each in ops)
            elif kind not in self._builtins.values():
                raise Refusal(
                    f"{self._file}: {title} is a custom operator, and no operator library is ever loaded; {_WAY_OUT}"
                )
        refuse_side_effects(self._file, graph, graph.node, _WAY_OUT)

    def refuse_quantised(self) -> None:
        """TensorFlow Lite rounds what goes into such a node as well as its weights, and ONNX would not."""
        found = [
            (self._title(kind, graph, operator), graph is not self.main or "LSTM" in kind or "RNN" in kind, tensor)
            for kind, graph, operator in self.operators()
            for tensor in (graph.tensors[index] for index in operator.inputs if index >= 0)
            if tensor.quantization and tensor.quantization.scale is not None
        ]
        if not found:
            return
        # Unrolled frames share their weights.
        uses = Counter(id(tensor) for _, _, tensor in found)
        recurring = [title for title, recurs, tensor in found if recurs or uses[id(tensor)] > 2]
        what = f"its recurrence is quantised at {recurring[0]}" if recurring else f"{found[0][0]} is quantised"
        raise Refusal(
            f"{self._file}: {what}, and its rounding can't be reproduced; "
            f"export it with float32 or float16 weights, or {_WAY_OUT}"
        )

    def drop_cell_clips(self) -> tuple[str, ...]:
        """The converter gives every LSTM of Keras a limit that it was not trained with."""
        notes = []
        for kind, graph, operator in self.operators():
            if kind == LSTM and (limit := operator.builtinOptions.cellClip):
                operator.builtinOptions.cellClip = 0.0
                notes.append(
                    f"TensorFlow Lite clips the memory of {self._title(kind, graph, operator)} at {limit:g}; "
                    "the bundle doesn't, just as Keras doesn't"
                )
        return tuple(notes)

    def drop_lstm_states(self) -> None:
        """They are variables, which start as zeros, and which tf2onnx can't read."""
        for kind, _, operator in self.operators():
            if kind == LSTM:
                operator.inputs = [-1 if at in _LSTM_STATE_SLOTS else x for at, x in enumerate(operator.inputs)]

    def ports(self) -> tuple[dict[str, int], dict[str, int]]:
        """The tensor for each input and output, under the signature's names if there is one."""
        for signature in self.model.signatureDefs or ():
            if not signature.subgraphIndex:
                sides = signature.inputs, signature.outputs
                inputs, outputs = ({each.name.decode(): each.tensorIndex for each in side or ()} for side in sides)
                return in_natural_order(inputs), in_natural_order(outputs)
        inputs, outputs = (
            {self.name(self.main, at): int(at) for at in x} for x in (self.main.inputs, self.main.outputs)
        )
        return inputs, outputs


def _to_onnx(content: bytes) -> onnx.ModelProto:
    import tf2onnx

    with tempfile.TemporaryDirectory(prefix="gruserve-") as folder, warnings.catch_warnings(action="ignore"):
        (file := Path(folder, "graph.tflite")).write_bytes(content)
        model: onnx.ModelProto
        model, _ = tf2onnx.convert.from_tflite(str(file), opset=OPSET)
    mend(model)
    return model


def _interpreted(content: bytes, inputs: dict[str, int], outputs: dict[str, int]) -> Source:
    import tensorflow as tf

    def run(arrays: list[Array]) -> list[Array]:
        plain = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with warnings.catch_warnings(action="ignore"):
            interpreter = tf.lite.Interpreter(model_content=content, experimental_op_resolver_type=plain)
        for index, array in zip(inputs.values(), arrays, strict=True):
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        for index, array in zip(inputs.values(), arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs.values()]

    return Source(f"TensorFlow Lite {tf.__version__}", run)


def _as_translated(model: onnx.ModelProto, inputs: dict[str, str], outputs: dict[str, str]) -> Source:
    """The interpreter that comes with TensorFlow no longer runs Flex operators."""
    content = model.SerializeToString()

    def run(arrays: list[Array]) -> list[Array]:
        return list(open_session(content).run(list(outputs.values()), dict(zip(inputs.values(), arrays, strict=True))))

    return Source("its translation by tf2onnx, on onnxruntime", run)
