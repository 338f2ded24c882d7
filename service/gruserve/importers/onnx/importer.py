from gruserve.errors import Refusal
from gruserve.importers.onnx.adapt import adapt
from gruserve.importers.request import Imported, Request


def import_onnx(request: Request) -> Imported:
    if request.architecture or request.custom_objects:
        raise Refusal(
            f"{request.source} is an ONNX graph, complete in itself; drop --architecture and --custom-objects"
        )
    return adapt(request)
