"""FarmHash's Fingerprint64, by which TensorFlow puts a string into a bucket."""

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_WORD = 2**64


def fingerprint(data: bytes) -> int:
    return (_short(data) if len(data) <= 16 else _medium(data) if len(data) <= 64 else _long(data)) % _WORD


def _at(data: bytes, start: int, size: int = 8) -> int:
    return int.from_bytes(data[start : start + size or None], "little")


def _turned(x: int, bits: int) -> int:
    x %= _WORD
    return (x >> bits | x << 64 - bits) % _WORD


def _folded(x: int) -> int:
    x %= _WORD
    return x ^ x >> 47


def _joined(u: int, v: int, factor: int) -> int:
    return _folded((v ^ _folded((u ^ v) * factor)) * factor) * factor


def _short(data: bytes) -> int:
    size = len(data)
    factor = _K2 + 2 * size
    if size >= 8:
        first, last = _at(data, 0) + _K2, _at(data, -8)
        return _joined(_turned(last, 37) * factor + first, (_turned(first, 25) + last) * factor, factor)
    if size >= 4:
        return _joined(size + (_at(data, 0, 4) << 3), _at(data, -4, 4), factor)
    if size:
        return _folded((data[0] + (data[size // 2] << 8)) * _K2 ^ (size + (data[-1] << 2)) * _K0) * _K2
    return _K2


def _medium(data: bytes) -> int:
    factor = _K2 + 2 * len(data)
    a, b, c = _at(data, 0) * (_K1 if len(data) <= 32 else _K2), _at(data, 8), _at(data, -8) * factor
    y = _turned(a + b, 43) + _turned(c, 30) + _at(data, -16) * _K2
    z = _joined(y, a + _turned(b + _K2, 18) + c, factor)
    if len(data) <= 32:
        return z
    e, f = _at(data, 16) * factor, _at(data, 24)
    g, h = (y + _at(data, -32)) * factor, (z + _at(data, -24)) * factor
    return _joined(_turned(e + f, 43) + _turned(g, 30) + h, e + _turned(f + a, 18) + g, factor)


def _half_block(data: bytes, a: int, b: int) -> tuple[int, int]:
    a += _at(data, 0)
    inner, last = a + _at(data, 8) + _at(data, 16), _at(data, 24)
    return (inner + last) % _WORD, (_turned(b + a + last, 21) + _turned(inner, 44) + a) % _WORD


def _long(data: bytes) -> int:
    """Blocks of 64 bytes. The last overlaps the one before it, and is mixed with other factors."""
    y = 81 * _K1 + 113
    x, z, v, w = 81 * _K2 + _at(data, 0), _folded(y * _K2 + 113) * _K2, (0, 0), (0, 0)
    for start in range(0, len(data), 64):
        block, factor, weight = data[start : start + 64], _K1, 1
        if start + 64 >= len(data):
            block, factor, weight = data[-64:], _K1 + 2 * (z & 0xFF), 9
            v = v[0] + w[0] + len(data) - 1 - start, v[1]
            w = w[0] + len(data) - 1 - start + v[0], w[1]
        x = _turned(x + y + v[0] + _at(block, 8), 37) * factor ^ w[1] * weight
        y = _turned(y + v[1] + _at(block, 48), 42) * factor + v[0] * weight + _at(block, 40)
        z = _turned(z + w[0], 33) * factor
        v, w = _half_block(block, v[1] * factor, x + w[0]), _half_block(block[32:], z + w[1], y + _at(block, 16))
        x, z = z, x
    return _joined(_joined(v[0], w[0], factor) + _folded(y) * _K0 + z, _joined(v[1], w[1], factor) + x, factor)
