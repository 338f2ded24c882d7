"""The options that say how to read a checkpoint."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--architecture", metavar="FILE.json|FILE.py:FUNCTION", help="the model that the weights belong to")
    add("--custom-objects", type=Path, metavar="FILE.py", help="defines CUSTOM_OBJECTS, your own layers by name")
    repeated = partial(add, action="append", default=[])
    repeated("--inputs", metavar="TENSOR", help="where a foreign graph starts; may be repeated")
    repeated("--outputs", metavar="TENSOR", help="where it ends; may be repeated")
    repeated("--state", type=_pair, metavar="IN=OUT", help="a graph's own state; may be repeated")
    add_allow_code(parser)


def add_allow_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-code", action="store_true", help="let a model.toml name Python files, which are then run"
    )


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("architecture", "custom_objects", "inputs", "outputs", "allow_code")
    return {name: getattr(arguments, name) for name in names} | {"state_pairs": arguments.state}


def _pair(text: str) -> tuple[str, str]:
    given, _, gives = text.partition("=")
    if not given or not gives:
        raise argparse.ArgumentTypeError(f"expected INPUT=OUTPUT, got {text!r}")
    return given, gives
