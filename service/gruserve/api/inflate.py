"""Compressed request bodies."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from starlette.requests import Request

from gruserve.errors import BadInput

PIECE_BYTES = 2**18
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# Any other word means none: clients often give a character set in this header.
INFLATED, REFUSED = {"gzip", "x-gzip", "deflate"}, {"br", "zstd", "compress", "x-compress", "snappy", "lz4"}


def plain_body(request: Request) -> AsyncIterator[bytes]:
    """It inflates piece by piece, so the limits on a body apply to what comes out."""
    encoding = request.headers.get("content-encoding", "").lower()
    if encoding not in INFLATED and (INFLATED | REFUSED).intersection(encoding.replace(",", " ").split()):
        raise BadInput(f"the body's Content-Encoding is {encoding!r:.40}; use gzip, deflate or none")
    return _inflate(request.stream(), encoding) if encoding in INFLATED else request.stream()


async def _inflate(chunks: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    inflater, is_absent = zlib.decompressobj(GZIP_OR_ZLIB), True
    try:
        async for data in chunks:
            is_absent &= not data
            while piece := inflater.decompress(data, PIECE_BYTES):
                yield piece
                data = inflater.unconsumed_tail
                await asyncio.sleep(0)
            if inflater.unused_data:
                break
    except zlib.error as error:
        raise BadInput(f"the body is not valid {encoding} ({error})") from None
    if inflater.unused_data or not (inflater.eof or is_absent):
        raise BadInput(f"the body is not exactly one whole {encoding} stream")
