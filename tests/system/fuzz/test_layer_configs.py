"""A damaged architecture gives a checked bundle or a refusal."""

import json
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import h5py

from gruserve import convert_checkpoint
from gruserve.errors import Refusal
from tests.support.running import keras_cases
from tests.system.fuzz.capped import assert_finds_nothing, try_each

VALUES = [
    None, True, False, 0, 1, -1, 2, 3, 0.5, 10**4, 10**6, 2**31 - 1, -(2**31), 2**63, 10**400, 1e308, float("nan"),
    "", "x", "float64", "int32", "bool", "string", "same", "causal", "relu", "\0", "\ud800",
    [], [[]], [None], [0], [1, 1], [-1, -1], [None, None, None], [10**6, 10**6], {},
    {"class_name": "GRU", "config": {}},
]  # fmt: skip


def architecture_of(case):
    if case.options:
        return json.loads(case.options["architecture"].read_text())
    if zipfile.is_zipfile(case.source):
        with zipfile.ZipFile(case.source) as archive:
            return json.loads(archive.read("config.json"))
    with h5py.File(case.source) as file:
        return json.loads(file.attrs["model_config"])


def places_in(item):
    for key, value in item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ():
        if not str(key).endswith(("_initializer", "_regularizer", "_constraint", "compile_config")):
            yield item, key
            yield from places_in(value)


def mutate(rng, architecture):
    """Drops a value, or swaps it for an odd one or for another of the file's, which rewires the graph."""
    places = list(places_in(architecture))
    owner, key = rng.choice(places)
    old, how = owner[key], rng.random()
    if how < 0.15:
        del owner[key]
        return f"{key!r} dropped"
    alike = [other[at] for other, at in places if type(other[at]) is type(old) and (at == key or how < 0.3)]
    numbers = [value for value in VALUES if type(value) is int]
    choices = alike if how < 0.45 else numbers if type(old) is int and how < 0.8 else VALUES
    owner[key] = json.loads(json.dumps(rng.choice(choices)))
    return f"{key!r}: {old!r:.60} -> {owner[key]!r:.60}"


def fuzz(folder):
    def architecture(rng):
        case, file = rng.choice(cases), folder / "architecture.json"
        changed = architecture_of(case)
        changes = [mutate(rng, changed) for _ in range(rng.choice([1, 1, 2]))]
        file.write_text(json.dumps(changed))
        try:
            convert_checkpoint(case.source, folder / "bundle", architecture=file)
        except Refusal as refusal:
            assert not isinstance(refusal.__cause__, MemoryError), (case.name, changes)
        shutil.rmtree(folder / "bundle", ignore_errors=True)

    cases = keras_cases()
    sys.modules["tensorflow"] = None  # As on a plain install, where nothing is traced.
    try_each([architecture], 150, 3 * 2**30)


def test_a_damaged_architecture_is_converted_or_refused_within_the_caps():
    assert_finds_nothing("test_layer_configs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fuzz(Path(scratch))
