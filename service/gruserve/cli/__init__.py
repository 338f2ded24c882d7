"""The `gruserve` command. Each subcommand is a module here, with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from gruserve.errors import REFUSED, GruserveError

COMMANDS = {
    "serve": "serve checkpoints, bundles, or folders of them",
    "convert": "convert a checkpoint to a bundle",
    "inspect": "describe a checkpoint or a bundle",
    "check": "check models on this machine's GPU and CPU, and time them",
    "predict": "score a CSV file, with no server",
    "prune": "remove the kept bundles that no model and no session needs",
}
INTERRUPTED = 130


def build_parser(only: Sequence[str] = tuple(COMMANDS)) -> argparse.ArgumentParser:
    """Commands outside `only` are listed but not imported, which keeps start-up short."""
    parser = argparse.ArgumentParser(prog="gruserve", description="A model server for GRU sequence models.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in only:
            import_module(f"gruserve.cli.{name}").add_arguments(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = build_parser(only=words[:1]).parse_args(words)
    try:
        return import_module(f"gruserve.cli.{arguments.command}").run(arguments) or 0
    except GruserveError as error:
        print(f"gruserve: {error}", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED
