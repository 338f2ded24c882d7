"""Writes replies as JSON: a large one in pieces, between which other work goes on."""

import asyncio
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from gruserve.api.held import HeldBytes
from gruserve.engine.answer import Answer
from gruserve.engine.batches import Rows
from gruserve.engine.codec import Codec
from gruserve.sessions.answers import WHOLE_ANSWER
from gruserve.sessions.steps import Reply

JSON = "application/json"
VALUES_PER_PIECE = 8192
SMALL_REPLY_BYTES = 4 * VALUES_PER_PIECE


def dumps(value: Any) -> bytes:
    return orjson.dumps(value, _plain, orjson.OPT_SERIALIZE_NUMPY)


async def encode(value: Any) -> list[bytes]:
    pieces, unbroken = [], 0
    for piece in _pieces(value):
        pieces.append(piece)
        if (unbroken := unbroken + len(piece)) > SMALL_REPLY_BYTES:
            unbroken = 0
            await asyncio.sleep(0)
    return pieces


def small_step_reply(reply: Reply) -> bytes:
    codec = reply.layout.codec
    if reply.packing is WHOLE_ANSWER or (codec.has_labels and not reply.labels):
        return dumps({"step": reply.step} | codec.present(reply.answer()))
    document = {"step": reply.step, "outputs": reply.packing.unpack(reply.outputs)}
    if reply.labels:
        document["labels"] = reply.labels.of(reply.row)
    return orjson.dumps(document, _plain, orjson.OPT_SERIALIZE_NUMPY)


async def step_reply(reply: Reply, held: HeldBytes) -> list[bytes]:
    async with held.building(count_values((answer := reply.answer()).outputs)):
        return await encode_answer({"step": reply.step}, answer, reply.layout.codec)


async def encode_answer(head: dict[str, Any], answer: Answer, codec: Codec) -> list[bytes]:
    has_names = codec.has_labels or answer.top or answer.generated is not None
    large = (
        has_names
        and count_values([answer.outputs, answer.generated, *(indices for indices, _ in answer.top.values())])
        > VALUES_PER_PIECE
    )
    return await encode(head | (await asyncio.to_thread(codec.present, answer) if large else codec.present(answer)))


async def labels_of(outputs: dict[str, Rows], codec: Codec) -> dict[str, Any]:
    large = count_values(outputs) > VALUES_PER_PIECE
    return await asyncio.to_thread(codec.labels, outputs) if large else codec.labels(outputs)


def _plain(value: Any) -> Any:
    """What orjson can't write by itself."""
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError
    if value.dtype.kind == "c":
        return np.stack([value.real, value.imag], axis=-1)
    if value.ndim == 0 or value.dtype.kind not in "biuf":
        return value.tolist()
    return np.array(value, order="C")


def count_values(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.size
    if isinstance(value, dict):
        return sum(map(count_values, value.values()))
    if isinstance(value, list) and value:
        return sum(map(count_values, value)) if isinstance(value[0], np.ndarray | list | dict) else len(value)
    return 1


def _pieces(value: Any) -> Iterator[bytes]:
    count = count_values(value)
    if count <= VALUES_PER_PIECE:
        yield dumps(value)
    elif isinstance(value, dict):
        for index, (name, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + dumps(name) + b":"
            yield from _pieces(item)
        yield b"}"
    else:
        items = len(value) * VALUES_PER_PIECE // count
        for start in range(0, len(value), max(1, items)):
            yield b"," if start else b"["
            if items:
                yield dumps(value[start : start + items])[1:-1]
            else:
                yield from _pieces(value[start])
        yield b"]"
