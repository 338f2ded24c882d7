"""Reads a pickle as data, for scalers and for PyTorch checkpoints.

Nothing that the file names is imported or called: each call becomes an inert `PickledObject` for the caller.
"""

import bz2
import io
import lzma
import math
import pickletools
import re
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gruserve.bundle import Array

MAX_BYTES = 16 * 2**20
MAX_INSTRUCTIONS = 8_000_000
_ARRAY_WRAPPER = "NumpyArrayWrapper"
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
    "EMPTY_SET": lambda: PickledObject("builtins.set", ()),
}
_LITERALS = {opcode.name for opcode in pickletools.opcodes if _LITERAL.fullmatch(opcode.name)}


class Unreadable(Exception):
    """The message completes a sentence about the file."""


@dataclass(frozen=True)
class Name:
    """A class or function that the file refers to."""

    path: str


@dataclass(eq=False, repr=False)
class PickledObject:
    """What the file asked for: `path(*args)`, then given `items`, `entries` and `state`.

    payload: the array data of a joblib wrapper.
    """

    path: str
    args: tuple[Any, ...]
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)
    payload: Any = None

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


def read_pickle(data: bytes) -> Any:
    """A small file, which may be compressed."""
    with parsing("pickle or joblib file"):
        return Unpickler(io.BytesIO(_decompress(data))).run()


@contextmanager
def parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError, EOFError) as error:
        raise Unreadable(f"is damaged, or is not a whole {what} ({str(error)[:200]})") from error
    except (zlib.error, lzma.LZMAError, RecursionError) as error:
        raise Unreadable(f"is damaged ({error})") from error


def array_of(value: PickledObject) -> Array:
    """A NumPy array or scalar. Raises one of the errors that `parsing` takes."""
    shape, is_by_columns = (), False
    if value.name == _ARRAY_WRAPPER:
        dtype, data, shape = value.state["dtype"], value.payload, value.state["shape"]
        is_by_columns = value.state.get("order") == "F"
        if isinstance(data, PickledObject) and data.name == "_reconstruct":
            return array_of(data)
    elif value.name == "_reconstruct":
        shape, dtype, is_by_columns, data = value.state[-4:]
    elif value.name == "_frombuffer":
        (data, dtype, shape), is_by_columns = value.args[:3], value.args[3] == "F"
    elif value.name == "scalar":
        dtype, data = value.args
    else:
        raise ValueError(f"found a {value.name}")
    if isinstance(data, list):
        return np.fromiter(data, object).reshape(shape)
    return np.frombuffer(bytes_of(data), _dtype(dtype)).reshape(shape, order="F" if is_by_columns else "C")


def bytes_of(value: Any) -> bytes:
    """Before protocol 3, bytes are text, or a call that encodes text."""
    if isinstance(value, PickledObject):
        value = value.args[0] if value.args else b""
    return value.encode("latin-1") if isinstance(value, str) else b"" + value


def flat_values(value: Any) -> list[Any]:
    """The numbers or strings of a pickled array, scalar or list."""
    if not isinstance(value, PickledObject):
        return list(value) if isinstance(value, list | tuple) else [value]
    with parsing("array"):
        return list(array_of(value).ravel().tolist())


def _dtype(call: PickledObject) -> np.dtype[Any]:
    code, byte_order = call.args[0], call.state[1]
    if not re.fullmatch(r"[fiub][1248]|c8|c16|O[48]?|U\d{1,4}", code) or byte_order not in ("<", ">", "|", "="):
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


class Unpickler:
    """Each `run` reads the next pickle of the stream. A subclass says what names, calls and persistent ids mean."""

    def __init__(self, stream: io.BytesIO) -> None:
        self.stream = stream
        self._instructions = 0

    def named(self, path: str) -> Name:
        return Name(path)

    def called(self, path: str, args: tuple[Any, ...]) -> Any:
        if path in ("collections.OrderedDict", "collections.defaultdict"):
            # Python 2 gives the entries as a list of pairs.
            pairs = args[0] if args and isinstance(args[0], list) else []
            return OrderedDict(_pairs([part for key, value in pairs for part in (key, value)]))
        return PickledObject(path, args)

    def persistent(self, key: Any) -> Any:
        raise ValueError("it refers to data outside itself")

    def run(self) -> Any:
        stack = _Stack()
        for opcode, argument, _ in pickletools.genops(self.stream):
            self._instructions += 1
            if self._instructions > MAX_INSTRUCTIONS:
                raise Unreadable(f"is a pickle of more than the limit of {MAX_INSTRUCTIONS:,} instructions")
            if opcode.name in _LITERALS:
                stack.append(argument)
            elif opcode.name in _CONSTANTS:
                stack.append(_CONSTANTS[opcode.name]())
            else:
                self._apply(stack, opcode.name, argument)
        return stack.pop()

    def _apply(self, stack: "_Stack", opcode: str, argument: Any) -> None:
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                stack.memo[len(stack.memo) if argument is None else _key(argument)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(stack.memo[argument])
            case "MARK":
                stack.marks.append(len(stack))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "POP" | "POP_MARK":
                stack.take(None if opcode == "POP_MARK" or stack.marks[-1:] == [len(stack)] else 1)
            case "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                stack.append(tuple(stack.take(None if opcode == "TUPLE" else int(opcode[-1]))))
            case "LIST":
                stack.append(stack.take())
            case "FROZENSET":
                stack.append(PickledObject("builtins.frozenset", (stack.take(),)))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = stack.take(1 if opcode == "APPEND" else None)
                list.extend(stack[-1].items if isinstance(stack[-1], PickledObject) else stack[-1], items)
            case "DICT":
                stack.append(_pairs(stack.take()))
            case "SETITEM" | "SETITEMS":
                entries = _pairs(stack.take(2 if opcode == "SETITEM" else None))
                (stack[-1].entries if isinstance(stack[-1], PickledObject) else stack[-1]).update(entries)
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(self.named(".".join(argument.split(" ") if argument else stack.take(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                stack.append(self._call(*stack.take(3 if opcode == "NEWOBJ_EX" else 2)[:2]))
            case "INST" | "OBJ":
                function, *args = [self.named(argument.replace(" ", ".")), *stack.take()] if argument else stack.take()
                stack.append(self._call(function, tuple(args)))
            case "PERSID" | "BINPERSID":
                stack.append(self.persistent(argument or stack.pop()))
            case "BUILD":
                state = stack.pop()
                self._build(stack[-1], state)
            case _:
                raise Unreadable(f"uses the pickle instruction {opcode}, which no saved model or scaler does")

    def _call(self, function: Any, args: Any) -> Any:
        if not isinstance(args, tuple):
            raise ValueError("a call has no tuple of arguments")
        if isinstance(function, Name) and function.path.endswith("._reconstructor"):
            function, args = args[0], args[2:] * (args[2] is not None)
        # What is called may itself be the result of a call, as a bound method is.
        return self.called(function.path, args) if isinstance(function, Name) else PickledObject("", args)

    def _build(self, target: Any, state: Any) -> None:
        if isinstance(target, OrderedDict):
            return
        if not isinstance(target, PickledObject):
            raise ValueError("state is given to something that is not an object")
        target.state = state
        if target.name != _ARRAY_WRAPPER:
            return
        # joblib puts an array's data into the stream, right behind its wrapper.
        dtype = _dtype(state["dtype"])
        if dtype.hasobject:
            target.payload = self.run()
            return
        if state.get("numpy_array_alignment_bytes") is not None:
            self.stream.read(self.stream.read(1)[0])
        if len(state["shape"]) > 2:
            raise ValueError("an array has more than two axes")
        size = math.prod(map(int, state["shape"])) * dtype.itemsize
        target.payload = self.stream.read(size)
        if len(target.payload) != size:
            raise ValueError("an array is cut short")


class _Stack(list[Any]):
    def __init__(self) -> None:
        self.marks: list[int] = []
        self.memo: dict[Any, Any] = {}

    def take(self, count: int | None = None) -> list[Any]:
        """Without a count, everything since the last mark."""
        start = self.marks.pop() if count is None else len(self) - count
        items = self[start:]
        del self[start:]
        return items


def _pairs(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(map(_key, items[::2]), items[1::2], strict=True))


def _key(value: Any) -> Any:
    """Hashing anything else could take for ever: a tuple may hold itself twice over at every level."""
    is_plain = isinstance(value, str | bytes | float | None) or (isinstance(value, int) and abs(value) < 2**64)
    return value if is_plain or isinstance(value, PickledObject) else PickledObject("key", (value,))
