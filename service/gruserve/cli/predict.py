"""`gruserve predict`: scores a CSV file, with no server."""

import argparse
import csv
import json
import logging
import os
import sys
import tempfile
from pathlib import Path

from gruserve.arguments import parse_number, read_extras
from gruserve.cli.options import add_reading_options, reading_options
from gruserve.errors import Refusal
from gruserve.library import Model, load
from gruserve.scoring.job import STANDARD_INPUT, Job, score_file
from gruserve.scoring.table import Reading
from gruserve.scoring.times import ORDERS

DECIMAL_MARKS = {"point": ".", "comma": ","}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a checkpoint or a bundle")
    add("file", type=Path, metavar="FILE.csv", help="one frame, or one text, on each row; - for standard input")
    add("--output", type=Path, metavar="FILE", help="where to write the scores (default: standard output)")
    add("--id", metavar="COLUMN", help="the column that tells series apart; their rows may be interleaved")
    order = parser.add_mutually_exclusive_group().add_argument
    order("--time", type=_names, default=[], metavar="COLUMN", help="sort by it; DATE,TIME if those are two columns")
    order("--file-order", action="store_true", help="take the rows as they are, whatever their dates")
    add("--dates", choices=ORDERS, help="the order of day, month and year, if the dates don't show it")
    add("--keep", type=_names, action="extend", default=[], metavar="A,B", help="columns to copy to the output")
    add("--columns", type=_names, default=[], metavar="A,B", help="the model's columns, in the model's order")
    add("--window", metavar="N", help="answer on the last N rows (default: model.toml's; 0 for none)")
    add("--last", action="store_true", help="write only the last answer of each series")
    ahead = parser.add_mutually_exclusive_group().add_argument
    ahead("--generate", type=_generate, metavar="N|JSON", help="write so many new frames for each series, not scores")
    ahead("--top", type=_count, metavar="K", help="write only the highest scores, and their classes")
    add("--decimal", choices=DECIMAL_MARKS, help="the file's decimal mark, if its numbers don't show it")
    add("--header-line", type=_count, metavar="N", help="the header's line, if it can't be found; 0 for none")
    add("--encoding", help="the file's encoding, if it is not UTF-8, UTF-16 or Windows-1252")
    add("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="where the model runs (default: auto)")
    add_reading_options(parser)


def run(arguments: argparse.Namespace) -> None:
    logging.basicConfig(format="gruserve: %(message)s", level=logging.WARNING)
    if arguments.file != STANDARD_INPUT and not os.access(arguments.file, os.R_OK):
        raise Refusal(f"{arguments.file} does not exist, or can't be read")
    named = {name: getattr(arguments, name) for name in ("keep", "columns", "time", "dates", "file_order", "encoding")}
    decimal = DECIMAL_MARKS.get(arguments.decimal)
    reading = Reading(arguments.id, decimal=decimal, header_line=arguments.header_line, **named)
    window = None if arguments.window is None else parse_number(arguments.window)
    extras = read_extras(arguments.generate, arguments.top)
    job = Job(arguments.file, arguments.output, reading, window, arguments.last, extras)
    try:
        score_file(_load(arguments), job)
    except BrokenPipeError:
        # The reader, such as `head`, has enough. Python would complain again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _load(arguments: argparse.Namespace) -> Model:
    options = reading_options(arguments)
    if not any(value for name, value in options.items() if name != "allow_code"):
        return load(arguments.source, device=arguments.device, allow_code=arguments.allow_code)
    from gruserve.conversion.convert import convert_checkpoint

    with tempfile.TemporaryDirectory(prefix="gruserve-") as folder:
        report = convert_checkpoint(arguments.source, Path(folder, "bundle"), **options)
        for warning in report.warnings:
            logging.warning("%s", warning)
        return load(report.folder, device=arguments.device)


def _names(text: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])]


def _generate(text: str) -> object:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else {"frames": _count(text)}
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"expected a number of frames, or JSON as for /predict ({error})") from None


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, but got {text!r}")
    return int(text)
