"""All that a store keeps of one session, and its stored form."""

import sys
from typing import Annotated

import msgspec

from gruserve.errors import VersionMismatch

FORMAT_VERSION = 1
REVISION_SIZE = 8
# Behind the format's byte, and MessagePack's marks for an array and for a short string of bytes.
REVISION_OFFSET = 4

_FORMAT = bytes([FORMAT_VERSION])

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Session(msgspec.Struct, array_like=True, gc=False):
    """
    revision: random, and new at each write to a shared store. birth: random, and fixed at creation there.
    step: the next number expected. given: the inputs from creation. window: 0 for a stream.
    replies, older_replies: the latest steps, oldest first, for their retries.
    doubtful: a crash may have lost steps. expired: only the fact is still kept, or see `ended`.
    shapes: `Layout.shapes` of what it holds, or 0 in a record from before that was kept.
    """

    revision: bytes
    birth: bytes
    model: str
    version: str
    window: Count
    given: bytes
    state: bytes
    used_at: float
    step: Count = 0
    replies: bytes = b""
    older_replies: bytes = b""
    doubtful: bool = False
    expired: bool = False
    shapes: Count = 0

    @property
    def ended(self) -> bool:
        """Its last step deleted it. It is kept like an expired one, only so that this step can be retried."""
        return self.expired and bool(self.replies)

    def tombstone(self) -> "Session":
        return Session(self.revision, self.birth, "", "", 0, b"", b"", self.used_at, expired=True)

    def share_names(self) -> None:
        self.model, self.version = sys.intern(self.model), sys.intern(self.version)


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Session).decode


def encode(session: Session) -> bytes:
    return _FORMAT + _encode(session)


def decode(data: bytes) -> Session:
    if data[:1] != _FORMAT:
        found = f"format version {data[0]}" if data else "no format version"
        raise VersionMismatch(
            f"the session is stored with {found}, but this gruserve reads {FORMAT_VERSION}; upgrade it"
        )
    try:
        return _decode(data[1:])
    except (msgspec.DecodeError, ValueError) as error:
        raise damaged(str(error)) from error


def damaged(how: str) -> VersionMismatch:
    return VersionMismatch(f"the stored session is damaged ({how}); delete it from the store")
