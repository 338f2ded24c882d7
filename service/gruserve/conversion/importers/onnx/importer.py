from gruserve.conversion.importers.onnx.adapt import adapt
from gruserve.conversion.importers.request import Imported, Request
from gruserve.errors import Refusal


def import_onnx(request: Request) -> Imported:
    if request.architecture or request.custom_objects:
        raise Refusal(
            f"{request.source} is an ONNX graph, complete in itself; drop --architecture and --custom-objects"
        )
    return adapt(request)
