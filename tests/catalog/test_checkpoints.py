"""The catalog on real checkpoints, converted in real subprocesses."""

import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from gruserve.catalog.catalog import Catalog
from gruserve.catalog.converter import Converter
from gruserve.catalog.sources import scan
from gruserve.errors import Refusal
from gruserve.processing.processor import processor_of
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
        processor = processor_of(model.manifest)
        scaled = model.run({"readings": processor.scale("readings", DAY[None])} | model.zero_state(1))[0]
        return processor.unscale("forecast", scaled).item()

    folder = shutil.copytree(ROOT / "models", tmp_path / "models")
    catalog = start(folder, tmp_path)
    demo = catalog.current(None)
    assert (demo.name, demo.manifest.processing.window, catalog.problems()) == ("weather", 24, {})
    assert forecast(demo) == pytest.approx(FORECAST, rel=2e-5)

    toml = folder / "model.toml"
    toml.write_text(toml.read_text().replace('{columns = ["temperature"]}', "{mean = [114.44], std = [10.17]}"))
    settle(catalog)
    assert forecast(catalog.current(None)) == pytest.approx(FORECAST + 100, rel=2e-5)
    assert catalog.current(None).version != demo.version


@pytest.mark.parametrize("changed", ["model.toml", "scaler.json", "layers.py", "neighbour.py", "package/part.py"])
def test_every_file_that_decides_the_answers_is_watched(folder, tmp_path, changed):
    shutil.copy(CHECKPOINTS / "keras216-defaults" / "model.h5", folder)
    (folder / "model.toml").write_text('[convert]\ncustom_objects = "layers.py"\n[input]\nscaler = "scaler.json"\n')
    (folder / "package").mkdir()
    (folder / "package" / "__init__.py").touch()
    (source,) = scan([folder], {}, tmp_path / "bundles").sources.values()
    (folder / "notes.txt").touch()
    assert not source.has_changed()
    with (folder / changed).open("a") as file:
        file.write("\n")
    assert source.has_changed()


@pytest.fixture
def converter_runs(monkeypatch):
    """Puts a line of Python in the place of `gruserve convert`."""
    started, popen = [], subprocess.Popen

    def converter_runs(code):
        def start(_, **options):
            started.append(popen([sys.executable, "-S", "-c", code], **options))
            return started[-1]

        monkeypatch.setattr(subprocess, "Popen", start)
        return started

    return converter_runs


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("1 / 0", "ZeroDivisionError"),
        ("import os; raise SystemExit(os.environ.get('GRUSERVE_API_KEYS', 'no keys here'))", "no keys here"),
    ],
)
def test_a_crash_of_the_conversion_is_explained(converter_runs, monkeypatch, tmp_path, code, cause):
    monkeypatch.setenv("GRUSERVE_API_KEYS", "secret")
    converter_runs(code)
    with pytest.raises(Refusal, match=f"net.h5 .*{cause}"):
        Converter(allow_code=False).convert(Path("net.h5"), tmp_path)


def test_a_conversion_that_hangs_is_stopped(converter_runs, monkeypatch, tmp_path):
    started = converter_runs("import time; time.sleep(600)")
    monkeypatch.setattr("gruserve.catalog.converter.TIME_LIMIT_S", 0.01)
    with pytest.raises(Refusal, match="took over"):
        Converter(allow_code=False).convert(Path("net.h5"), tmp_path)
    assert started[0].returncode == -signal.SIGKILL


def test_closing_stops_a_conversion(converter_runs, folder, tmp_path):
    started = converter_runs("import time; time.sleep(600)")
    catalog = start(folder, tmp_path)
    (folder / "net.h5").touch()
    refreshing = threading.Thread(target=settle, args=[catalog], daemon=True)
    refreshing.start()
    while not started and refreshing.is_alive():
        time.sleep(0.01)
    catalog.close()
    refreshing.join(60)
    assert started[0].returncode == -signal.SIGKILL
