"""The stored form of an answer to a step with `top` or `generate`, which no packing of the outputs can hold."""

import struct
from typing import Any

import msgspec
import numpy as np

from gruserve.engine.answer import Answer
from gruserve.sessions.packing import Packing, misfit

SIZE = struct.Struct("<I")
# Stands where a reply's packing would. The bytes are their size, and then MessagePack.
WHOLE_ANSWER = Packing((), (), ())

_encode = msgspec.msgpack.Encoder(enc_hook=lambda array: (array.dtype.str, array.shape, array.tobytes())).encode


def pack_answer(answer: Answer) -> bytes:
    data = _encode((answer.outputs, answer.top, answer.generated, answer.fed))
    return SIZE.pack(len(data)) + data


def unpack_answer(data: bytes) -> Answer:
    try:
        outputs, top, generated, fed = msgspec.msgpack.decode(data[SIZE.size :])
        tops = {name: (_array(*indices), _array(*scores)) for name, (indices, scores) in top.items()}
        return Answer(
            {name: _array(*y) for name, y in outputs.items()}, None, tops, generated and _array(*generated), fed
        )
    except (msgspec.DecodeError, ValueError, TypeError, AttributeError):
        raise misfit() from None


def _array(dtype: str, shape: list[int], data: bytes) -> Any:
    return np.frombuffer(data, dtype).reshape(shape)
