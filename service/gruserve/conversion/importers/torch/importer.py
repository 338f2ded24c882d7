import hashlib
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from gruserve.bundle import Origin
from gruserve.conversion.frameworks import Framework, require
from gruserve.conversion.importers.onnx.adapt import Export, adapt
from gruserve.conversion.importers.onnx.graph_runner import Source
from gruserve.conversion.importers.onnx.kept_state import Exposed, with_kept_state
from gruserve.conversion.importers.onnx.sandbox import Sandbox
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.torch.draft import draft_architecture
from gruserve.conversion.importers.torch.loading import load_weights, unwrapped
from gruserve.conversion.importers.torch.weights import Checkpoint, read_checkpoint
from gruserve.conversion.importers.user_code import blamed_on, call_architecture, source_digests
from gruserve.errors import Refusal


def import_torch(request: Request, sandbox: Sandbox | None = None) -> Imported:
    require(Framework.TORCH, f"reading the PyTorch weights in {request.source}")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch

    from gruserve.conversion.importers.torch.kept_state import WithState
    from gruserve.conversion.importers.torch.tracing import Flat, export, guess_example

    checkpoint = read_checkpoint(request.source)
    if request.architecture is None or request.function is None:
        raise _needs_architecture(request.source, checkpoint)
    if request.inputs or request.outputs:
        raise Refusal(f"--inputs and --outputs don't cut {request.source}; change the module's forward instead")
    request.refuse(("custom-objects",), "takes its whole form from --architecture")
    where = f"{request.architecture}:{request.function}"
    # Whatever the module draws at random and keeps out of its state dict is then the same on every conversion.
    torch.manual_seed(0)
    model, example = call_architecture(request.architecture, request.function)
    if not isinstance(model, torch.nn.Module):
        raise Refusal(f"{where} returned a {type(model).__name__}, but {request.source} needs a torch.nn.Module")
    while isinstance(model, torch.nn.DataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, torch.nn.DataParallel) else model._orig_mod
    warnings = load_weights(model, checkpoint, request.source)
    flat = Flat(model, guess_example(model, where) if example is None else example)
    architecture, function = request.architecture, request.function

    def imported(module: Flat, asked: Request) -> Imported:
        with tempfile.TemporaryDirectory(prefix="gruserve-") as folder:
            file = Path(folder, "exported.onnx")
            warnings.extend(export(module, file, where))
            origin, digest = Origin(checkpoint.format, "PyTorch"), _digest(model, architecture, function)
            source = Source(f"PyTorch {torch.__version__}", module.run, any_size=True)
            return adapt(asked, Export(file, origin, digest, source, tuple(warnings)), sandbox)

    def expose() -> Exposed:
        with blamed_on("finding the state in the module's attributes"):
            module = WithState(flat)
        return module.names, partial(imported, module)

    return with_kept_state(request, imported(flat, request), expose)


def _needs_architecture(file: Path, checkpoint: Checkpoint) -> Refusal:
    weights = unwrapped(max(checkpoint.state_dicts.values(), key=len))
    draft = draft_architecture({name: tuple(tensor.shape) for name, tensor in weights.items()})
    return Refusal(
        f"{file} holds weights alone, which don't determine a model; give --architecture FILE.py:FUNCTION. "
        f"This draft comes from their names and shapes. Correct it, save it as architecture.py, and give "
        f"--architecture architecture.py:build\n\n{draft}"
    )


def _digest(model: Any, architecture: Path, function: str) -> str:
    import torch

    digest = hashlib.sha256(function.encode() + source_digests(architecture))
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()
