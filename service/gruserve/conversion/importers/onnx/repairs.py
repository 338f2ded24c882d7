"""Opens an ONNX file, and mends whatever would keep onnxruntime from running it."""

from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, inliner, numpy_helper, shape_inference, version_converter

from gruserve.bundle import Layer
from gruserve.conversion.importers.onnx.half import should_widen, widen
from gruserve.conversion.importers.onnx.layers import describe_layers
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.onnx.files import count_weights, digest_of, read_model, set_weights_aside
from gruserve.conversion.onnx.runtime import newest_versions
from gruserve.conversion.onnx.unfuse import make_time_major, unfuse
from gruserve.errors import Refusal

MAX_NODES = 100_000
_OLDEST_OPSET = 11
_BUILT_IN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")
_WIDENED = "its float16 nodes are computed in float32, so answers may differ from the file's in the third digit"


@dataclass(frozen=True)
class Opened:
    """`original` is the graph cut as asked; `repaired` runs, and declares no shape but those of its inputs.

    widened: whether `repaired` computes in float32 what `original` does in float16.
    """

    original: bytes
    repaired: bytes
    digest: str
    weight_count: int
    producer: str
    layers: tuple[Layer, ...]
    widened: bool
    warnings: tuple[str, ...]


def open_graph(file: Path, scratch: Path, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Opened:
    model = read_model(file)
    digest = digest_of(model)
    producer = f"{model.producer_name} {model.producer_version}".strip() or "an unknown exporter"
    producer += f", opset {edit.opset_of(model)}"
    _settle_constants(model)
    _refuse_nan(model)
    set_weights_aside(model, scratch)
    model = ModelProto.FromString(model.SerializeToString())
    if model.functions:
        model = inliner.inline_local_functions(model, convert_version=True)
    if sum(1 for _ in edit.all_nodes(model.graph)) > MAX_NODES:
        raise Refusal(f"it has more than the limit of {MAX_NODES} nodes")
    edit.tidy(model.graph)
    if inputs or outputs:
        _cut(model, inputs, outputs)
    _refuse_operators(model)
    original, weight_count = model.SerializeToString(), count_weights(model)
    model = _in_supported_versions(model)
    _settle_constants(model)
    _name_recurrent_nodes(model)
    if widened := should_widen(model, _element_types(model)):
        widen(model, scratch)
    warnings = (_WIDENED,) * widened + _doubtful_grus(model)
    types = _element_types(model)
    layers = describe_layers(model.graph, types)
    _mend_recurrent_nodes(Builder.of(model), types)
    forget_shapes(model.graph)
    return Opened(original, model.SerializeToString(), digest, weight_count, producer, layers, widened, warnings)


def layers_of(model: ModelProto) -> tuple[Layer, ...]:
    return describe_layers(model.graph, _element_types(model))


def _settle_constants(model: ModelProto) -> None:
    """Makes every constant an initializer, and no initializer an input."""
    model.ir_version = max(model.ir_version, 4)
    for graph in list(edit.all_graphs(model.graph)):
        given_out = {value.name for value in graph.output}
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            if node.op_type == "Constant" and node.attribute[0].name == "value" and node.output[0] not in given_out:
                graph.initializer.append(node.attribute[0].t)
                graph.initializer[-1].name = node.output[0]
                del graph.node[index]
    constants = {tensor.name for tensor in model.graph.initializer}
    edit.replace_all(model.graph.input, [value for value in model.graph.input if value.name not in constants])


def _refuse_nan(model: ModelProto) -> None:
    """onnxruntime's recurrent nodes would turn it into finite, plausible numbers."""
    for tensor in (tensor for graph in edit.all_graphs(model.graph) for tensor in graph.initializer):
        floating = tensor.data_type in (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
        if floating and len(tensor.dims) > 1 and np.isnan(numpy_helper.to_array(tensor).max(initial=0)):
            raise Refusal(f"the weights {tensor.name!r} hold NaN; export a checkpoint from before training diverged")


def _cut(model: ModelProto, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> None:
    graph, names = model.graph, edit.defined_in(model.graph)
    inferred = shape_inference.infer_shapes(model, data_prop=True).graph
    known = {value.name: value for value in (*inferred.value_info, *inferred.output, *inferred.input)}
    for name in inputs + outputs:
        if name not in names:
            near = ", ".join(get_close_matches(name, sorted(names), 5, 0)) or "none"
            raise Refusal(f"it has no tensor {name!r} for --inputs or --outputs; the nearest names are: {near}")
        if name in inputs and not (name in known and known[name].type.tensor_type.HasField("shape")):
            raise Refusal(f"the shape of {name!r} is unknown, so it can't be an input; cut at another tensor")
    if outputs:
        chosen = (known.get(name, onnx.ValueInfoProto(name=name)) for name in dict.fromkeys(outputs))
        edit.replace_all(graph.output, chosen)
    others = [value for value in graph.input if value.name not in inputs]
    edit.replace_all(graph.input, [known[name] for name in dict.fromkeys(inputs)] + others)
    b = Builder.of(model)
    for node in graph.node:
        node.output[:] = [b.name("cut") if name in inputs else name for name in node.output]
    edit.tidy(graph)
    used = {name for node in graph.node for name in edit.reads(node)} | {value.name for value in graph.output}
    edit.replace_all(graph.input, [value for value in graph.input if value.name in used or value.name in inputs])


def _refuse_operators(model: ModelProto) -> None:
    domains = {""}
    for node in edit.all_nodes(model.graph):
        domains.add(node.domain)
        if node.domain not in _BUILT_IN_DOMAINS:
            raise Refusal(
                f"{edit.title(node)} is a custom operator of {node.domain!r}, and no operator library is ever loaded; "
                "export the model with standard operators, or cut the node off with --inputs or --outputs"
            )
        if node.op_type in _RANDOM:
            raise Refusal(
                f"{edit.title(node)} draws random numbers, so no answer could be checked or repeated; "
                "export the model in inference mode, or cut the graph before the node with --outputs"
            )
    edit.replace_all(model.opset_import, [o for o in model.opset_import if o.domain in domains | {"ai.onnx"}])


def _in_supported_versions(model: ModelProto) -> ModelProto:
    newest_ir, newest_opset = newest_versions()
    opset = edit.opset_of(model)
    wanted = min(max(opset, _OLDEST_OPSET), newest_opset)
    if opset > onnx.defs.onnx_opset_version():
        raise Refusal(f"it has opset {opset}, unknown to this onnx; export it with opset {wanted}, or upgrade onnx")
    if wanted != opset:
        try:
            model = version_converter.convert_version(model, wanted)
        except Exception as error:
            raise Refusal(f"its opset {opset} can't be rewritten ({error}); export it with opset {wanted}") from error
    model.ir_version = min(max(model.ir_version, 6), newest_ir)
    return model


def _doubtful_grus(model: ModelProto) -> tuple[str, ...]:
    nodes = [node for node in edit.all_nodes(model.graph) if node.op_type == "GRU"]
    return tuple(
        f"{edit.title(node)} is from PyTorch but lacks linear_before_reset=1, which every GRU of PyTorch has. The "
        "exporter of PyTorch 2.10 left it out (pytorch/pytorch#189225). The node is served as written, which is not "
        "what was trained; export it again with dynamo=False, or convert the checkpoint itself"
        for node in nodes
        if model.producer_name.lower() == "pytorch" and not edit.attributes(node).get("linear_before_reset")
    )


def _name_recurrent_nodes(model: ModelProto) -> None:
    b, used = Builder.of(model), set()
    for node in edit.all_nodes(model.graph):
        if node.name in used or (not node.name and node.op_type in (*edit.FUSED, "Loop", "Scan")):
            node.name = b.name(node.name or node.op_type.lower())
        if node.name:
            used.add(node.name)


def _element_types(model: ModelProto) -> dict[str, int]:
    types: dict[str, int] = {}
    for graph in edit.all_graphs(shape_inference.infer_shapes(model).graph):
        types |= {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return types


def _mend_recurrent_nodes(b: Builder, types: dict[str, int]) -> None:
    for node in list(b.graph.node):
        for inner in edit.subgraphs(node):
            _mend_recurrent_nodes(b.at(inner), types)
        if node.op_type in edit.FUSED:
            make_time_major(b, node)
            if types.get(node.input[1]) == TensorProto.DOUBLE:
                unfuse(b, node, np.float64)
    edit.tidy(b.graph)


def forget_shapes(graph: GraphProto) -> None:
    """onnxruntime folds declared shapes into constants, and they may be only those of the exporter's example."""
    for inner in edit.all_graphs(graph):
        del inner.value_info[:]
        for value in (*inner.output, *(inner.input if inner is not graph else ())):
            if value.type.HasField("tensor_type") and value.type.tensor_type.shape.dim:
                for dim in value.type.tensor_type.shape.dim:
                    dim.Clear()
