"""Converts GRU checkpoints exactly, and serves them with their state.

The names in `__all__`, and those of `gruserve.client`, are the public interface. Every other module is private.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# onnxruntime reads this as it is imported; its own switch comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from gruserve.errors import BadInput, GruserveError, NonFiniteResult, NotStreamable, Refusal, TooLarge, VersionMismatch

if TYPE_CHECKING:
    from gruserve.api.app import create_app
    from gruserve.conversion.convert import Report, convert_checkpoint
    from gruserve.conversion.live import export
    from gruserve.conversion.verify.checks import Check
    from gruserve.library import Model, Stream, load
    from gruserve.results import Result, State
    from gruserve.settings import Settings

__all__ = [
    "BadInput",
    "Check",
    "GruserveError",
    "Model",
    "NonFiniteResult",
    "NotStreamable",
    "Refusal",
    "Report",
    "Result",
    "Settings",
    "State",
    "Stream",
    "TooLarge",
    "VersionMismatch",
    "convert_checkpoint",
    "create_app",
    "export",
    "load",
]

# Imported on first use, so that a server loads nothing of conversion, nor a client anything of the server.
_HOMES = {
    "api.app": ("create_app",),
    "conversion.convert": ("Report", "convert_checkpoint"),
    "conversion.live": ("export",),
    "library": ("Model", "Stream", "load"),
    "conversion.verify.checks": ("Check",),
    "results": ("Result", "State"),
    "settings": ("Settings",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
