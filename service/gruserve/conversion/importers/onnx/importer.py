from gruserve.conversion.importers.onnx.adapt import adapt
from gruserve.conversion.importers.request import Imported, Request


def import_onnx(request: Request) -> Imported:
    request.refuse(("architecture", "custom-objects"), "is an ONNX graph, complete in itself")
    return adapt(request)
