"""Bodies that are long enough for the quick parser get the answers and the refusals of the general one."""

import json
import random

import numpy as np
import pytest

from gruserve.api.float_json import MIN_BODY_BYTES, parse_floats
from tests.support.servers import assert_close, to_json
from tests.support.zoo import frames, gru
from tests.system.fuzz.mutations import damage_bytes, damage_document

pytest.importorskip("simdjson")

PADDING = b" " * MIN_BODY_BYTES
FAULTS = ["true", "null", '"1.5"', "[1]", "[]", "{}", "1e39", "1e999", "NaN", "1, 2", "", "01", "1" + "0" * 40]
BODIES = [
    *(f'{{"model": "gru", "inputs": [[[1, 2, 3], [4, {fault}, 6]]]}}' for fault in FAULTS),
    '{"model": "gru", "inputs": [[[1, 2, 3], [4, 5], [6, 7, 8, 9]]]}',
    '{"model": "gru", "inputs": [[[1, 2, 3], [[4, 5], [], 6]]]}',
    '{"model": "gru", "inputs": [[[1, 2, 3], "abc"]]}',
    '{"model": "gru", "inputs": [[[1, 2, 3]], [[4, 5, 6], [7, 8, 9]]]}',
    '{"model": "gru", "inputs": [[[1, 2, 3]]], "inputs": [[[4, 5, 6]]]}',
    '{"model": "gru", "inputs": {"x": [[[1, 2, 3]]], "x\\u0000": [[[4, 5, 6]]]}}',
    '{"model": "gru", "inputs": [[[1, 2, 3]]], "return_state": [1]}',
    '{"model": "gru", "inputs": [[[1, 2, 3]]], "return_state": true}',
    '{"model": "gru", "inputs": [[1, 2, 3]]}',
    '{"model": "gru", "inputs": [[]]}',
    '{"model": "tokens", "inputs": {"ids": [[1, 2]], "gain": [[1, 2]]}}',
    '{"model": "tokens", "inputs": {"ids": [[1, 2.0000000000000004]], "gain": [[1, 2]]}}',
    "[[[1, 2, 3]]]",
]


def test_numbers_become_arrays_with_every_digit():
    x = np.random.default_rng(0).normal(size=(2, 50, 3)) * 10.0 ** np.arange(-150, 150).reshape(2, 50, 3)
    document = parse_floats(to_json({"inputs": {"x": x}, "model": "gru"}).encode())
    assert document["model"] == "gru"
    np.testing.assert_array_equal(document["inputs"]["x"], x, strict=True)


def test_a_long_prediction_goes_on_from_its_state(server):
    x = frames(2, 200)
    first = server.predict("gru", x[:, :100], return_state=True)
    second = server.predict("gru", x[:, 100:], state=first["state"], version=first["version"])
    assert_close(np.concatenate([first["outputs"]["y"], second["outputs"]["y"]], 1), [gru(row) for row in x])


def assert_parsed_alike(server, body):
    general, quick = (server.post("/predict", padding + body) for padding in (b"", PADDING))
    if "not valid JSON" in general.body.get("detail", ""):
        assert quick.problem == general.problem, body
    else:
        assert quick.body == general.body, body


@pytest.mark.parametrize("body", BODIES)
def test_an_unusual_body_is_answered_alike(server, body):
    assert_parsed_alike(server, body.encode())


def test_a_damaged_body_is_answered_alike(server):
    rng, request = random.Random(0), {"model": "gru", "inputs": {"x": frames(2, 3).tolist()}, "return_state": True}
    for _ in range(150):
        for body in to_json(damage_document(rng, request)).encode(), damage_bytes(rng, json.dumps(request).encode()):
            # Zero bytes at the very start would say UTF-16.
            assert_parsed_alike(server, b"    " + body)
