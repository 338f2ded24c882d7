from dataclasses import replace

from gruserve.bundle import Origin
from gruserve.conversion.frameworks import Framework, require
from gruserve.conversion.importers.onnx.graph_runner import Source
from gruserve.conversion.importers.onnx.sandbox import Sandbox
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.tensorflow_graphs.frozen import cut, in_session, read_message
from gruserve.conversion.importers.tensorflow_graphs.saved_model import files_of, load_signature
from gruserve.conversion.importers.tensorflow_graphs.to_onnx import (
    digest_files,
    first_line,
    import_graph,
    silence_converters,
)
from gruserve.errors import Refusal


def import_frozen_graph(request: Request, sandbox: Sandbox | None = None) -> Imported:
    file = request.source
    require(Framework.TENSORFLOW, f"reading the frozen graph {file}")
    import tensorflow as tf

    if request.architecture:
        raise Refusal(f"{file} is a frozen graph, whose weights can't be put into another model; drop --architecture")
    whole = read_message(file, tf.compat.v1.GraphDef())
    graph, inputs, outputs = cut(file, whole, request.inputs, request.outputs)
    source = in_session(graph, list(inputs.values()), list(outputs.values()))
    origin = Origin("TensorFlow frozen graph", f"TensorFlow, GraphDef version {whole.versions.producer}")
    return import_graph(request, graph, inputs, outputs, origin, digest_files([file]), source, sandbox=sandbox)


def import_bare_saved_model(request: Request, sandbox: Sandbox | None = None) -> Imported:
    folder = request.source
    require(Framework.TENSORFLOW, f"reading the SavedModel {folder}")
    import tensorflow as tf

    silence_converters()
    served = load_signature(folder)
    if request.outputs and set(request.outputs) <= served.outputs.keys():
        served = replace(served, outputs={name: served.outputs[name] for name in request.outputs})
    inputs, outputs = served.inputs, served.outputs
    try:
        graph = served.frozen()
    except Exception as error:
        raise Refusal(f"the graph of {folder} can't be frozen ({first_line(error)}); give --architecture") from error
    source = Source(f"TensorFlow {tf.__version__}", served.run)
    if set(request.inputs) - inputs.keys() or set(request.outputs) - outputs.keys():
        taken = [inputs.get(name, name) for name in request.inputs]
        given = [outputs.get(name, name) for name in request.outputs or outputs]
        graph, inputs, tensors = cut(folder, graph, taken, given)
        outputs = dict(zip(request.outputs or outputs, tensors.values(), strict=True))
        source = in_session(graph, list(inputs.values()), list(outputs.values()))
    warnings = tuple(
        f"the variable {variable.name!r} is state, so it starts from zeros and not from its saved value"
        for variable in served.states
    )
    origin, digest = Origin("SavedModel", served.saved_with), digest_files(files_of(folder))
    return import_graph(request, graph, inputs, outputs, origin, digest, source, warnings, sandbox)
