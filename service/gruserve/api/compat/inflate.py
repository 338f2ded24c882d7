"""Compressed request bodies."""

import asyncio
import zlib

from starlette.requests import Request
from starlette.types import Message

from gruserve.errors import BadInput

PIECE_BYTES = 2**18
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def inflated(request: Request) -> Request:
    """The request with a plain body. It inflates piece by piece, so the limits on a body apply to what comes out."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return request
    if encoding not in ("gzip", "deflate"):
        raise BadInput(f"the body's Content-Encoding is {encoding!r:.40}; use gzip, deflate or none")
    inflater, more_to_come = zlib.decompressobj(GZIP_OR_ZLIB), True

    async def receive() -> Message:
        nonlocal more_to_come
        if data := inflater.unconsumed_tail:
            await asyncio.sleep(0)
        elif more_to_come:
            message = await request.receive()
            if message["type"] != "http.request":
                return message
            data, more_to_come = message.get("body", b""), message.get("more_body", False)
        try:
            piece = inflater.decompress(data, PIECE_BYTES)
        except zlib.error as error:
            raise BadInput(f"the body is not valid {encoding} ({error})") from None
        if inflater.unused_data or not (inflater.eof or piece or more_to_come):
            raise BadInput(f"the body is not exactly one whole {encoding} stream")
        return {"type": "http.request", "body": piece, "more_body": more_to_come or not inflater.eof}

    return Request(request.scope, receive)
