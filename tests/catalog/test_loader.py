"""The catalog on real checkpoints, converted in real subprocesses."""

import shutil

import numpy as np
import pytest

from gruserve.bundle.processing import Processing
from gruserve.catalog.catalog import Catalog
from gruserve.catalog.converter import Converter
from gruserve.errors import Refusal
from gruserve.processing.processor import Processor
from tests.support.paths import CHECKPOINTS, ROOT

# A held-out day of the demo's data, and what Keras made of it.
DAY = np.transpose([
    [26.1, 27.2, 27.8, 28.9, 28.9, 28.9, 27.8, 26.1, 25.6, 23.9, 23.3, 23.3,
     22.8, 22.8, 22.8, 22.8, 21.7, 21.7, 22.2, 25.6, 27.2, 28.3, 29.4, 30.6],
    [79, 74, 69, 65, 65, 65, 69, 77, 79, 85, 87, 90, 90, 90, 90, 90, 93, 93, 97, 85, 79, 74, 72, 68],
    [990] * 4 + [989] * 4 + [990] * 2 + [991] * 2 + [990] * 5 + [991] * 7,
])  # fmt: skip
FORECAST = 31.06788


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def conversions(monkeypatch):
    converted, convert = [], Converter.convert
    monkeypatch.setattr(Converter, "convert", lambda *given: converted.append(given[1].name) or convert(*given))
    return converted


def start(path, tmp_path):
    catalog = Catalog([path], bundle_dir=tmp_path / "bundles")
    catalog.load()
    return catalog


def settle(catalog):
    catalog.refresh()
    catalog.refresh()


def assert_answers_as(model, case):
    golden = np.load(CHECKPOINTS / case / "golden.npz")
    (tensor,) = model.signature.inputs
    results = model.run({tensor.name: golden["x0"].astype(tensor.dtype)} | model.zero_state(len(golden["x0"])))
    np.testing.assert_allclose(results[0], golden["y0"], atol=2e-5)


def test_a_checkpoint_is_converted_once_and_replaced_only_by_a_sound_one(folder, tmp_path, conversions):
    old, new = "keras216-defaults", "keras224-cudnn-stateful"
    file = shutil.copy(CHECKPOINTS / old / "model.h5", folder / "net.h5")
    catalog = start(folder, tmp_path)
    first = catalog.current("net")
    assert_answers_as(first, old)

    file.write_bytes(b"")
    settle(catalog)
    assert catalog.current("net") is first
    assert "net.h5" in catalog.problems()["net"]

    shutil.copy(CHECKPOINTS / new / "model.h5", file)
    settle(catalog)
    assert_answers_as(catalog.current("net"), new)
    assert catalog.problems() == {}

    conversions.clear()
    replica = start(shutil.copytree(folder, tmp_path / "mounted elsewhere"), tmp_path)
    assert_answers_as(replica.current("net"), new)
    assert_answers_as(replica.fetch("net", first.version), old)
    assert conversions == []


def test_a_refused_checkpoint_is_refused_in_the_converters_words(folder, tmp_path):
    (folder / "notes.h5").write_text("not a model")
    with pytest.raises(Refusal) as refusal:
        start(folder / "notes.h5", tmp_path)
    assert "notes.h5" in str(refusal.value)
    assert "to see more" not in str(refusal.value)


def test_the_demo_gives_kerass_forecast_and_follows_its_model_toml(tmp_path):
    def forecast(model):
        processor = Processor(model.signature, model.manifest.processing)
        scaled = model.run({"readings": processor.scale("readings", DAY[None])} | model.zero_state(1))[0]
        return processor.unscale("forecast", scaled).item()

    folder = shutil.copytree(ROOT / "models", tmp_path / "models", ignore=shutil.ignore_patterns("opticks*"))
    catalog = start(folder, tmp_path)
    demo = catalog.current(None)
    assert (demo.name, demo.manifest.processing.window, catalog.problems()) == ("weather", 24, {})
    assert forecast(demo) == pytest.approx(FORECAST, rel=2e-5)

    toml = folder / "model.toml"
    toml.write_text(toml.read_text().replace('{columns = ["temperature"]}', "{mean = [114.44], std = [10.17]}"))
    settle(catalog)
    assert forecast(catalog.current(None)) == pytest.approx(FORECAST + 100, rel=2e-5)
    assert catalog.current(None).version != demo.version


@pytest.fixture
def demo(tmp_path):
    return shutil.copytree(ROOT / "models", tmp_path / "demo", ignore=shutil.ignore_patterns("opticks*"))


def test_a_model_toml_that_lost_its_settings_leaves_the_old_version_serving(demo, tmp_path):
    catalog, toml = start(demo, tmp_path), demo / "model.toml"
    good, whole = catalog.current("weather"), toml.read_bytes()
    blanks = [b"", b" \r\n", b"\xef\xbb\xbf", b"# Hourly", b'checkpoint = "weather.keras"\n[input]\n']
    for left in [*blanks, bytes(len(whole)), whole[:40] + bytes(100), whole[:-20]]:
        toml.write_bytes(left)
        settle(catalog)
        assert catalog.current("weather") is good
        assert str(toml) in catalog.problems()["weather"]
    toml.unlink()
    toml.symlink_to("gone.toml")
    settle(catalog)
    assert "model.toml can't be read" in catalog.problems()["weather"]
    toml.write_bytes(whole)
    (demo / "weather.model.toml").touch()
    settle(catalog)
    assert "weather.model.toml has lost all its settings" in catalog.problems()["weather"]

    with pytest.raises(Refusal, match="lost all its settings"):
        start(demo, tmp_path)
    restarted = Catalog([demo], bundle_dir=tmp_path / "bundles")
    restarted.load(fall_back=True)
    assert restarted.current("weather").version == good.version

    (demo / "weather.model.toml").write_text("format_version = 1")
    settle(catalog)
    assert (catalog.current("weather").manifest.processing, catalog.problems()) == (Processing(), {})


def test_a_model_toml_that_was_always_blank_is_served_with_a_warning(demo, tmp_path):
    (demo / "model.toml").write_text("# nothing yet")
    catalog = start(demo, tmp_path)
    assert "model.toml sets nothing" in catalog.current("weather").manifest.warnings[-1]
    shutil.copy(CHECKPOINTS / "keras216-defaults" / "model.h5", demo / "weather.keras")
    settle(catalog)
    assert_answers_as(catalog.current("weather"), "keras216-defaults")
