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

DECIMAL_MARKS = {"point": ".", "comma": ","}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a checkpoint or a bundle")
    add("file", type=Path, metavar="FILE.csv", help="one frame, or one text, on each row; - for standard input")
    add("--output", type=Path, metavar="FILE", help="where to write the scores (default: standard output)")
    add("--id", metavar="COLUMN", help="the column that tells series apart; their rows may be interleaved")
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
    job = Job(
        file=arguments.file,
        output=arguments.output,
        id_column=arguments.id,
        keep=arguments.keep,
        columns=arguments.columns,
        window=None if arguments.window is None else parse_number(arguments.window),
        last=arguments.last,
        encoding=arguments.encoding,
        decimal=DECIMAL_MARKS.get(arguments.decimal),
        header_line=arguments.header_line,
        extras=read_extras(arguments.generate, arguments.top),
    )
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
