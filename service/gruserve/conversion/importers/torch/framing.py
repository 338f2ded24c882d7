"""Stands in for what PyTorch's exporter can't write of an audio front end: `unfold`, and a complex STFT."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MOVES = {"transpose", "permute", "squeeze", "unsqueeze", "contiguous", "__getitem__"}


class ExportableFraming(TorchFunctionMode):  # type: ignore[misc]
    """Keeps the real and imaginary parts of each spectrum, and takes magnitudes from those.

    The complex tensor then drops out of the trace, unless it is used in some other way, which the exporter refuses.
    """

    def __init__(self) -> None:
        super().__init__()
        self._spectra: dict[int, tuple[Any, Any, Any]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is torch.Tensor.unfold:
            return _unfold(*args, **kwargs)
        if function is torch.stft and kwargs.get("return_complex") and not args[0].is_complex():
            parts = function(*args, **kwargs | {"return_complex": False})
            return self._spectrum(parts[..., 0], parts[..., 1])
        if args and id(args[0]) in self._spectra:
            _, real, imaginary = self._spectra[id(args[0])]
            name = function.__self__.__name__ if name == "__get__" else name
            if name in _MOVES:
                return self._spectrum(*(function(part, *args[1:], **kwargs) for part in (real, imaginary)))
            if name in ("abs", "absolute", "__abs__"):
                return (real * real + imaginary * imaginary).sqrt()
            if name in ("real", "imag"):
                return real if name == "real" else imaginary
            if name == "view_as_real":
                return torch.stack([real, imaginary], -1)
            if name in ("shape", "size"):
                return function(real, *args[1:], **kwargs)
        return function(*args, **kwargs)

    def _spectrum(self, real: Any, imaginary: Any) -> Any:
        whole = torch.complex(real, imaginary)
        self._spectra[id(whole)] = whole, real, imaginary
        return whole


def _unfold(x: Any, dimension: int, size: int, step: int) -> Any:
    axis = dimension % x.ndim
    places = torch.arange(0, x.size(axis) - size + 1, step)[:, None] + torch.arange(size)
    return x[(*[slice(None)] * axis, places)].permute(*(at for at in range(x.ndim + 1) if at != axis + 1), axis + 1)
