"""The public interface as data. Run this module to record it, after adding to it."""

import argparse
import inspect
import json
import tempfile
from pathlib import Path

import gruserve
import gruserve.client
from gruserve.cli import build_parser
from tests.support.servers import serving

SNAPSHOTS = Path(__file__).parent / "snapshots"


def openapi():
    with tempfile.TemporaryDirectory() as empty, serving(empty) as server:
        document = server.ok("GET", "/openapi.json")
    del document["info"]["version"]
    return document


def flags():
    [commands] = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    found = {
        name: [" ".join(action.option_strings) or action.metavar or action.dest for action in parser._actions]
        for name, parser in commands.choices.items()
    }
    return found | {"variables": [f"GRUSERVE_{name.upper()}" for name in gruserve.Settings.model_fields]}


def parameters(function):
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def described(item):
    if not inspect.isclass(item):
        return parameters(item)
    if issubclass(item, Exception):
        return item.code
    own = [base for base in reversed(item.__mro__) if base.__module__.startswith("gruserve")]
    members = {name: member for base in own for name, member in vars(base).items()}
    return {
        name: parameters(member) if inspect.isfunction(member) else "property"
        for name, member in members.items()
        if (name == "__init__" or name[0] != "_") and (inspect.isfunction(member) or isinstance(member, property))
    }


def names():
    modules = (gruserve, gruserve.client)
    return {
        f"{module.__name__}.{name}": described(getattr(module, name)) for module in modules for name in module.__all__
    }


SURFACES = {"openapi": openapi, "flags": flags, "names": names}

if __name__ == "__main__":
    SNAPSHOTS.mkdir(exist_ok=True)
    for name, surface in SURFACES.items():
        (SNAPSHOTS / f"{name}.json").write_text(json.dumps(surface(), indent=1) + "\n")
