"""`gruserve convert`."""

import argparse
import sys
from pathlib import Path

from gruserve.cli.options import add_reading_options, reading_options
from gruserve.conversion.convert import FORMATS, convert_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a checkpoint")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="the folder of the bundle")
    parser.add_argument("--format", action="append", default=[], choices=FORMATS, help="an export; may be repeated")
    add_reading_options(parser)


def run(arguments: argparse.Namespace) -> None:
    report = convert_checkpoint(
        arguments.source, arguments.output, formats=arguments.format, **reading_options(arguments)
    )
    for warning in report.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    for check in report.checks:
        print(f"compared {check.compared}: largest difference {check.difference:.1e} (bound {check.bound:.1e})")
    print(f"wrote {report.folder}, version {report.version}")
