"""Reads a pickle or joblib file as data.

Nothing that the file names is imported or called: each call becomes an inert `PickledObject` for the caller.
"""

import bz2
import io
import lzma
import math
import pickletools
import re
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_BYTES = 16 * 2**20
_ARRAY_WRAPPER = "NumpyArrayWrapper"
_PLUMBING = re.compile(
    r"numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|(sklearn\.externals\.)?joblib\.numpy_pickle\.NumpyArrayWrapper"
    r"|copy_?reg\._reconstructor|(builtins|__builtin__)\.object|_codecs\.encode"
)
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x78": zlib.decompressobj,
    b"\x1f\x8b": lambda: zlib.decompressobj(wbits=31),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ": lambda: lzma.LZMADecompressor(memlimit=16 * MAX_BYTES),
    b"\x5d\x00": lambda: lzma.LZMADecompressor(memlimit=16 * MAX_BYTES),
}
_LZ4 = b"\x04\x22\x4d\x18"
_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_CONSTANTS: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
}


class Unreadable(Exception):
    """The message completes a sentence about the file."""


@dataclass(frozen=True)
class _Name:
    path: str


@dataclass(eq=False, repr=False)
class PickledObject:
    """What the file asked for: `name(*args)`, then given `state`. `payload` is the array data of a joblib wrapper."""

    name: str
    args: tuple[Any, ...]
    state: Any = None
    payload: Any = None


def read_pickle(data: bytes, classes: Collection[str]) -> Any:
    """`classes` are the dotted names allowed beside NumPy's arrays."""
    try:
        return _Machine(io.BytesIO(_decompress(data)), classes).run()
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, OSError, EOFError) as error:
        raise Unreadable(f"is not a whole pickle or joblib file ({error})") from error
    except (zlib.error, lzma.LZMAError, RecursionError) as error:
        raise Unreadable(f"is damaged ({error})") from error


def flat_values(value: Any) -> list[Any]:
    """The numbers or strings of a pickled array, scalar or list."""
    try:
        return _flat_values(value)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise Unreadable(f"holds a damaged array ({error})") from error


def _flat_values(value: Any) -> list[Any]:
    if not isinstance(value, PickledObject):
        return list(value) if isinstance(value, list | tuple) else [value]
    if value.name == _ARRAY_WRAPPER:
        dtype, data = value.state["dtype"], value.payload
        if isinstance(data, PickledObject) and data.name == "_reconstruct":
            return _flat_values(data)
    elif value.name == "_reconstruct":
        dtype, data = value.state[-3], value.state[-1]
    elif value.name == "_frombuffer":
        data, dtype = value.args[:2]
    elif value.name == "scalar":
        dtype, data = value.args
    else:
        raise ValueError(f"found a {value.name}")
    if isinstance(data, list):
        return data
    if isinstance(data, PickledObject):
        data = data.args[0]
    return list(np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, _dtype(dtype)).tolist())


def _dtype(call: PickledObject) -> np.dtype[Any]:
    code, byte_order = call.args[0], call.state[1]
    if not re.fullmatch(r"[fiub][1248]|O[48]?|U\d{1,4}", code) or byte_order not in ("<", ">", "|", "="):
        raise ValueError("its dtype is not a plain one")
    return np.dtype(object if code.startswith("O") else byte_order + code)


def _decompress(data: bytes) -> bytes:
    if data.startswith(_LZ4):
        raise Unreadable("is compressed with lz4; save it with joblib.dump(scaler, path)")
    for magic, decompressor in _DECOMPRESSORS.items():
        if data.startswith(magic):
            data = decompressor().decompress(data, MAX_BYTES + 1)
            break
    if len(data) > MAX_BYTES:
        raise Unreadable(f"holds more than {MAX_BYTES} bytes, too much for a scaler")
    return data


class _Machine:
    def __init__(self, stream: io.BytesIO, classes: Collection[str]) -> None:
        self.stream = stream
        self.classes = classes
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> Any:
        for opcode, argument, _ in pickletools.genops(self.stream):
            if _LITERAL.fullmatch(opcode.name):
                self.stack.append(argument)
            elif opcode.name in _CONSTANTS:
                self.stack.append(_CONSTANTS[opcode.name]())
            else:
                self._apply(opcode.name, argument)
        return self.stack.pop()

    def _apply(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self.marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                stack.append(tuple(self._pop(None if opcode == "TUPLE" else int(opcode[-1]))))
            case "LIST":
                stack.append(self._pop())
            case "APPEND" | "APPENDS":
                items = self._pop(1 if opcode == "APPEND" else None)
                list.extend(stack[-1], items)
            case "DICT":
                stack.append(_pairs(self._pop()))
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if opcode == "SETITEM" else None)
                dict.update(stack[-1], _pairs(items))
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(self._name(".".join(argument.split(" ") if argument else self._pop(2))))
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(*self._pop(2)))
            case "BUILD":
                state = stack.pop()
                self._build(stack[-1], state)
            case _:
                raise Unreadable(f"uses the pickle instruction {opcode}, which a saved scaler does not")

    def _pop(self, count: int | None = None) -> list[Any]:
        """Without a count, everything since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _name(self, path: str) -> _Name:
        if path not in self.classes and not _PLUMBING.fullmatch(path):
            raise Unreadable(f"names {path[:200]!r}, which is not on the allow-list")
        return _Name(path)

    def _build(self, target: Any, state: Any) -> None:
        if not isinstance(target, PickledObject):
            raise ValueError("state is given to something that is not an object")
        target.state = state
        if target.name != _ARRAY_WRAPPER:
            return
        # joblib puts an array's data into the stream, right behind its wrapper.
        dtype = _dtype(state["dtype"])
        if dtype.hasobject:
            target.payload = _Machine(self.stream, self.classes).run()
            return
        if state.get("numpy_array_alignment_bytes") is not None:
            self.stream.read(self.stream.read(1)[0])
        if len(state["shape"]) > 2:
            raise ValueError("an array has more than two axes")
        size = math.prod(map(int, state["shape"])) * dtype.itemsize
        target.payload = self.stream.read(size)
        if len(target.payload) != size:
            raise ValueError("an array is cut short")


def _pairs(items: list[Any]) -> dict[str, Any]:
    # Hashing anything else could take for ever: a tuple may hold itself twice over at every level.
    if not all(isinstance(key, str) for key in items[::2]):
        raise ValueError("a key is not a string")
    return dict(zip(items[::2], items[1::2], strict=True))


def _call(function: _Name, args: tuple[Any, ...]) -> PickledObject:
    if function.path.endswith("._reconstructor"):
        function, args = args[0], ()
    return PickledObject(function.path.rpartition(".")[2], args)
