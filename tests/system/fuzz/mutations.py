"""Seeded damage to documents and to bytes."""

import copy
import struct

ODD_VALUES = [
    None, True, False, 0, 1, -1, 2, 3, 2.0, 0.5, -0.0, 255, 2**31, 2**32, 2**62, 2**63, 2**64, 10**30, 1e39, 1e308,
    float("nan"), float("inf"), "", "x", "y", "h", "batch", "time", "any", "float64", "bool", "complex64", "BYTES",
    "INT64", "BOOL", "\0", "\ud800", "é" * 2000, "../..", [], [[]], [[[]]], [0], [[1, 2]], [None], ["good film"], {},
    {"": {}}, {"\ud800": 1}, {"b64": "/w=="}, {"a": 1}, [{"a": 1, "b": 2, "c": None}],
]  # fmt: skip
ODD_BYTES = [
    *(struct.pack("<I", number) for number in (0, 1, 2**16, 2**31, 2**32 - 1)),
    *(struct.pack("<f", number) for number in (float("nan"), float("inf"), 3e38)),
    b"\xff" * 8, b"\0", b"\n", b"\r", b'"', b",", b";", b"[", b"]", b"{", b"=", b"-", b".", b"e999", b"9" * 5000,
    b"[" * 2000, b"\xef\xbb\xbf", b"\xff\xfe",
]  # fmt: skip


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start, odd = rng.randrange(len(data) + 1), rng.choice(ODD_BYTES)
        end = rng.choice([start + 1, start + 4, rng.randint(start, len(data) + 1), len(data)])
        match rng.randrange(6):
            case 0 | 1:
                data[start : start + 1] = rng.randbytes(1)
            case 2:
                data[start : start + len(odd)] = odd
            case 3:
                data[start:start] = odd
            case 4:
                data[start:start] = data[start:end]
            case 5:
                del data[start:end]
    return bytes(data)


def damage_document(rng, document, values=ODD_VALUES):
    root = [copy.deepcopy(document)]
    for _ in range(rng.choice([1, 1, 2])):
        holder, key = rng.choice(list(_places(root)))
        match rng.randrange(8):
            case 0 if holder is not root:
                del holder[key]
            case 1:
                holder[key] = [holder[key]] * rng.choice([1, 2])
            case 2:
                other, other_key = rng.choice(list(_places(root)))
                holder[key] = copy.deepcopy(other[other_key])
            case 3 if isinstance(holder, dict):
                holder[rng.choice([value for value in values if isinstance(value, str)])] = holder.pop(key)
            case _:
                holder[key] = copy.deepcopy(rng.choice(values))
    return root[0]


def _places(holder):
    """Of a list of numbers only the first and last, so that tensors don't crowd out all else."""
    keys = list(holder) if isinstance(holder, dict) else range(len(holder))
    if isinstance(holder, list) and len(holder) > 2 and all(isinstance(item, float) for item in holder):
        keys = [0, len(holder) - 1]
    for key in keys:
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
