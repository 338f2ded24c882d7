"""Reads a file for the page, as `gruserve predict` does."""

import asyncio
import tempfile
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from gruserve.api.context import context_of
from gruserve.api.http.routes import respond_json
from gruserve.engine.codec import Codec
from gruserve.errors import BadInput, Refusal, TooLarge
from gruserve.scoring.columns import input_columns
from gruserve.scoring.lines import TextFile
from gruserve.scoring.numbers import MARKS
from gruserve.scoring.reading import open_table, ordered_records
from gruserve.scoring.scratch import Scratch
from gruserve.scoring.table import Reading
from gruserve.scoring.times import ORDERS

MAX_BYTES = 8 * 2**20
USE_THE_COMMAND = 'use "gruserve predict" for a larger one'

router = APIRouter(include_in_schema=False)


@router.post("/page/read")
async def read(request: Request) -> Response:
    """Gives the file's `text`, and unless that is JSON or lines of text, the `inputs` in it, frame by frame."""
    context, asked = context_of(request), request.query_params
    codec = context.service.versions.codec(context.catalog.current(asked.get("model")))
    reading = Reading(
        time=[name.strip() for name in asked.get("time", "").split(",") if name.strip()],
        dates=asked["dates"] if asked.get("dates") in ORDERS else None,
        decimal={name: mark for mark, name in MARKS.items()}.get(asked.get("decimal", "")),
        file_order=asked.get("dates") == "file-order",
    )
    async with context.bodies.read(request) as chunks:
        if sum(map(len, chunks)) > MAX_BYTES:
            raise TooLarge(f"the page takes files of up to {MAX_BYTES // 2**20} MiB; {USE_THE_COMMAND}")
        async with context.reading_a_table:
            return await respond_json(await asyncio.to_thread(_read, b"".join(chunks), codec, reading))


def _read(data: bytes, codec: Codec, reading: Reading) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="gruserve-") as folder, closing(Scratch()) as scratch:
        (path := Path(folder, "data")).write_bytes(data)
        try:
            file = TextFile(path, "The data", None)
            found["text"] = text = "".join(file.lines())
            if text.lstrip().startswith(("[", "{")):
                return found
            inputs = input_columns(codec)
            if any(column.whole_text for column in inputs):
                return found
            most = min(codec.limits.frames, codec.limits.output_values // inputs[-1].part.stop)
            records = ordered_records(open_table(file, inputs, reading), inputs, reading, scratch)
            rows = [record.values for record in islice(records, most + 1)]
        except Refusal as error:
            raise BadInput(str(error), **found) from None
    if len(rows) > most:
        raise TooLarge(f"the data has more rows than the limit of {most}; {USE_THE_COMMAND}")
    return found | {"inputs": {column.tensor.name: column.by_frame(rows) for column in inputs}}
