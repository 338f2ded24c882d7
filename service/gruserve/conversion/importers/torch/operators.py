"""Decides which of PyTorch's operators a file may use: those that only compute."""

import re
from typing import Any

import torch

from gruserve.checkpoints.pickles import Unreadable
from gruserve.conversion.importers.torch.files import QUANTIZED

# Text is how an operator would be told of a file, a host or code. These take a word that only chooses a formula.
_TAKE_A_WORD = re.compile(
    r"(gelu|div|divide|pad|einsum|conv[123]d|_convolution_mode|stft|fft_\w+|linalg_(matrix_)?norm|scatter\w*|meshgrid"
    r"|searchsorted|add|eq|ne|lt|gt|le|ge|slice|index|count|split|list|len|cat|copy|pop|remove|Float|Int|device"
    r"|_assert_\w+|warn|set_grad_enabled)_?"
)
# Those that write to a file or skip the checks of bounds, and those of threads, processes and autograd.
_BARRED = re.compile(
    r"save|load|from_file|_?print|set_|_?resize\w*|_?unsafe_(masked_)?index\w+|_reshape_alias\w*|_?sparse\w*|_?nested\w*"
    r"|backward|grad|wait|dist_\w+|get_gradients|manual_seed|_?mkldnn\w*|_?cudnn\w*|_foreach\w*|\w*_backward\w*"
)


def operator(namespace: str, name: str) -> Any:
    """An operator of PyTorch's own, with all its overloads."""
    if re.search("quantiz", f"{namespace} {name}"):
        raise Unreadable(QUANTIZED)
    found: Any = getattr(torch.ops.aten, name, None) if namespace == "aten" and not _BARRED.fullmatch(name) else None
    schemas = (
        [getattr(found, overload)._schema for overload in found.overloads()] if hasattr(found, "overloads") else []
    )
    takes_text = any(str(each.type) in ("str", "Optional[str]") for schema in schemas for each in schema.arguments)
    if not schemas or (takes_text and not _TAKE_A_WORD.fullmatch(name)):
        raise barred(f"{namespace}::{name}")
    return found


def barred(name: str) -> Unreadable:
    return Unreadable(
        f"uses {name[:100]}, which is not known to only compute, so nothing of it was run; "
        "save the model without it, or give its state dict and --architecture"
    )
