from dataclasses import replace

from gruserve.bundle import Origin
from gruserve.conversion.frameworks import Framework, require
from gruserve.conversion.importers.onnx.graph_runner import Source
from gruserve.conversion.importers.onnx.kept_state import with_kept_state
from gruserve.conversion.importers.onnx.sandbox import Sandbox
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.tensorflow_graphs.frozen import cut, in_session, read_message
from gruserve.conversion.importers.tensorflow_graphs.kept_state import exposed, state_names
from gruserve.conversion.importers.tensorflow_graphs.saved_model import files_of, load_signature
from gruserve.conversion.importers.tensorflow_graphs.to_onnx import (
    digest_files,
    first_line,
    import_graph,
    silence_converters,
)
from gruserve.conversion.importers.user_code import blamed_on
from gruserve.errors import Refusal


def import_frozen_graph(request: Request, sandbox: Sandbox | None = None) -> Imported:
    file = request.source
    require(Framework.TENSORFLOW, f"reading the frozen graph {file}")
    import tensorflow as tf

    request.refuse(("architecture", "custom-objects"), "is a frozen graph, complete in itself")
    whole = read_message(file, tf.compat.v1.GraphDef())
    graph, inputs, outputs = cut(file, whole, request.inputs, request.outputs)
    source = in_session(graph, list(inputs.values()), list(outputs.values()))
    origin = Origin("TensorFlow frozen graph", f"TensorFlow, GraphDef version {whole.versions.producer}")
    return import_graph(request, graph, inputs, outputs, origin, digest_files([file]), source, sandbox=sandbox)


def import_bare_saved_model(request: Request, sandbox: Sandbox | None = None) -> Imported:
    folder = request.source
    require(Framework.TENSORFLOW, f"reading the SavedModel {folder}")
    import tensorflow as tf

    request.refuse(("custom-objects",), "is read as a bare graph, which has no layers to define")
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
    is_cut = set(request.inputs or inputs) != inputs.keys() or set(request.outputs) - outputs.keys()
    if is_cut:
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
    plain = import_graph(request, graph, inputs, outputs, origin, digest, source, warnings, sandbox)
    names = [] if is_cut else state_names(served)

    def with_state(paired: Request) -> Imported:
        with blamed_on("making inputs of its variables"):
            pure = exposed(served, names)
            pure_graph = pure.frozen()
        runs = Source(source.name, pure.run)
        return import_graph(paired, pure_graph, pure.inputs, pure.outputs, origin, digest, runs, warnings, sandbox)

    return with_kept_state(request, plain, lambda: (names, with_state))
