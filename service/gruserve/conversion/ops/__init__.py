"""One module for each family of layers, with all that is known of it. Each registers its readers as it is imported."""

from importlib import import_module
from pkgutil import iter_modules


def register_readers() -> None:
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
