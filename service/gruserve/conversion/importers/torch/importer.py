"""Reads a PyTorch file, and says what else it needs. PyTorch itself is imported only once the module can be had."""

import math
from typing import Any

from gruserve.bundle import Origin
from gruserve.conversion.frameworks import Framework, require, require_installed
from gruserve.conversion.importers.onnx.sandbox import Sandbox
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.torch.draft import draft_architecture
from gruserve.conversion.importers.torch.files import Checkpoint, Form, read_checkpoint, reading
from gruserve.conversion.importers.torch.weights import Contents, find_contents, unwrapped, users_classes
from gruserve.errors import Incomplete, Refusal


def import_torch(request: Request, sandbox: Sandbox | None = None) -> Imported:
    file, checkpoint = request.source, read_checkpoint(request.source)
    with reading(file):
        contents = find_contents(checkpoint.content)
    is_whole = bool(contents.modules) or checkpoint.form is Form.EXPORT
    kind = "pickled PyTorch module" if is_whole and checkpoint.form is Form.PICKLE else checkpoint.form.value
    if request.inputs or request.outputs:
        raise Refusal(f"--inputs and --outputs don't cut {file}; change the module's forward instead")
    try:
        _check_options(request, checkpoint, contents, is_whole)
        require_installed(Framework.TORCH, f"converting {file}")
    except Incomplete as missing:
        raise Incomplete(str(missing), **_facts(kind, contents)) from None
    require(Framework.TORCH, f"converting {file}")

    from gruserve.conversion.importers.torch.converting import convert_module
    from gruserve.conversion.importers.torch.opening import from_architecture, from_file

    opened = from_architecture(request, contents) if request.function else from_file(request, checkpoint, contents)
    return convert_module(request, *opened, Origin(kind, "PyTorch"), sandbox)


def _check_options(request: Request, checkpoint: Checkpoint, contents: Contents, is_whole: bool) -> None:
    file = request.source
    if request.function:
        request.refuse(("custom-objects",), "takes its whole form from --architecture")
    elif not is_whole or request.architecture:
        draft = draft_architecture({name: x.shape for name, x in _weights(contents).items()})
        raise Incomplete(
            f"{file} holds weights alone, which don't determine a model; give --architecture FILE.py:FUNCTION. "
            f"This draft comes from their names and shapes. Correct it, save it as architecture.py, and give "
            f"--architecture architecture.py:build\n\n{draft}"
        )
    elif checkpoint.form is not Form.PICKLE:
        request.refuse(("custom-objects",), "holds its own code")
    elif not request.custom_objects and (classes := users_classes(contents)):
        raise Incomplete(
            f"{file} is a whole module that needs the code of {', '.join(classes[:6])}, and no name in a file is ever "
            "imported; give --custom-objects FILE.py, which defines or imports that, or --architecture FILE.py:FUNCTION"
        )


def _weights(contents: Contents) -> dict[str, Any]:
    """Those of one model, which may lie apart, as an encoder's and a decoder's do."""
    largest = contents.largest()
    place = next(place for place, weights in contents.state_dicts.items() if weights is largest)
    parts = {at[-1]: unwrapped(each) for at, each in contents.state_dicts.items() if at and at[:-1] == place[:-1]}
    layered = {key: each for key, each in parts.items() if any("weight" in name for name in each)}
    if len(layered) > 1 and len({repr({n: x.shape for n, x in each.items()}) for each in layered.values()}) == len(
        layered
    ):
        return {
            f"{key.removesuffix('_state_dict')}.{name}": x for key, each in layered.items() for name, x in each.items()
        }
    return unwrapped(largest)


def _facts(kind: str, contents: Contents) -> dict[str, Any]:
    tensors = [
        {"name": name, "dtype": x.storage.dtype.name if x.storage else "none", "shape": list(x.shape)}
        for name, x in _weights(contents).items()
    ]
    count = sum(math.prod(x.shape) for x in _weights(contents).values())
    return {"format": kind, "saved_with": "PyTorch", "weights": count, "tensors": tensors}
