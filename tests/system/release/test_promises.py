"""What a release has promised: its interface stays, and what it stored opens."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gruserve
from gruserve.bundle import open_bundle
from tests.support.running import Case, assert_close, convertible_cases
from tests.system.release.surface import SNAPSHOTS, SURFACES

STORED = Path(__file__).parent / "stored"
VERSIONS = json.loads((STORED / "versions.json").read_text())


@pytest.mark.parametrize("name", SURFACES)
def test_the_interface_is_the_recorded_one(name):
    assert SURFACES[name]() == json.loads((SNAPSHOTS / f"{name}.json").read_text())


@pytest.mark.parametrize("case", list(convertible_cases()))
def test_a_checkpoint_keeps_its_version_its_tensor_names_and_its_state(case, bundle_of):
    manifest = open_bundle(bundle_of(case)).manifest
    signature = manifest.signature
    # A model that didn't stream left no state in any store, and may come to stream.
    state = signature.state if VERSIONS[case.name]["state"] else ()
    assert {
        "version": manifest.version,
        "inputs": [tensor.name for tensor in signature.inputs],
        "outputs": [tensor.name for tensor in signature.outputs],
        "state": [f"{tensor.name} {tensor.dtype} {list(tensor.shape[1:])}" for tensor in state],
    } == VERSIONS[case.name]


def assert_answers_as_the_stored_toml_says(model):
    case, mean, std = Case("tf215-causal-conv"), np.array([10, 20, 30]), np.array([1, 2, 4])
    [x], [y] = case.golden("x"), case.golden("y")
    frames = [dict(zip("abc", frame, strict=True)) for frame in (x[0] * std + mean).tolist()]
    stream = model.stream(window=False)
    assert_close([np.concatenate([stream.step([frame]).output for frame in frames])], [y[0]])
    windowed = model.stream().step(frames[:5])
    assert windowed.label == [["low", "high"][place] for place in y[0, :5].argmax(-1)]


def test_a_bundle_of_format_1_opens():
    assert_answers_as_the_stored_toml_says(gruserve.load(STORED / "bundle-1", device="cpu"))


def test_a_model_toml_of_the_first_release_gives_the_version_that_it_gave(tmp_path):
    shutil.copy(STORED / "model-1.toml", tmp_path / "model.toml")
    checkpoint = shutil.copy(Case("tf215-causal-conv").source, tmp_path)
    model = gruserve.load(gruserve.convert_checkpoint(checkpoint, tmp_path / "bundle").folder, device="cpu")
    assert_answers_as_the_stored_toml_says(model)
    assert model.version == gruserve.load(STORED / "bundle-1", device="cpu").version
