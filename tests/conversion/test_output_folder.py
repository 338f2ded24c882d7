import shutil
from pathlib import Path

import pytest

from gruserve import convert_checkpoint
from gruserve.cli import main
from gruserve.conversion.output_folder import staged
from gruserve.errors import Refusal
from tests.support.bundles import write_bundle
from tests.support.running import Case

SOURCE = Case("keras216-defaults").source


@pytest.fixture
def out(tmp_path):
    return write_bundle(tmp_path / "out")


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def put(out, text, *exports):
    """Puts in a bundle whose every file holds `text`, and gives the warnings."""
    with staged(out, SOURCE, []) as (folder, warnings):
        for name in ("manifest.json", "probes.npz", *exports):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
    return warnings


@pytest.mark.parametrize(
    "words",
    [
        "out/model.keras --output out",
        "out/model.onnx --output out",
        "out/saved_model --output out",
        "out/saved_model/weights.h5 --output out",
        "out/saved_model/link.h5 --output out",
        "./out/../out/model.keras --output linked",
        "linked/model.keras --output out",
        "link.h5 --output out",
        "holder --output out",
        "own.h5 --architecture out/saved_model/model.json --output out",
        "own.h5 --architecture out/saved_model/code.py:build --output out",
        "own.h5 --custom-objects out/saved_model/code.py --output out",
        "scaled.h5 --output out",
        "configured.h5 --output out",
    ],
)
def test_no_input_is_replaced(out, tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    for folder in ("out/saved_model", "holder"):
        Path(folder).mkdir()
    for name in ("out/model.keras", "out/saved_model/weights.h5", "own.h5", "scaled.h5", "configured.h5"):
        shutil.copy(SOURCE, name)
    for name in ("model.json", "code.py", "scaler.pkl", "settings.toml"):
        (out / "saved_model" / name).touch()
    Path("scaled.model.toml").write_text("[input]\nscaler = 'out/saved_model/scaler.pkl'")
    Path("configured.model.toml").symlink_to(out / "saved_model" / "settings.toml")
    Path("linked").symlink_to(out)
    Path("out/saved_model/link.h5").symlink_to(SOURCE)
    for link in ("link.h5", "holder/model.h5"):
        Path(link).symlink_to(out / "model.keras")
    before = contents(tmp_path)
    assert main(["convert", *words.split()]) == 2
    assert "the bundle would replace" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_other_files_are_not_touched_even_if_one_is_the_source(out):
    source = shutil.copy(SOURCE, out / "trained.h5")
    (out / "dangling").symlink_to("nowhere")
    before = source.stat().st_ino, out.stat().st_ino
    convert_checkpoint(source, out)
    assert (source.stat().st_ino, out.stat().st_ino) == before
    assert (out / "dangling").is_symlink()


def test_our_own_exports_go_with_their_bundle(out):
    assert put(out, "first", "model.keras", "saved_model/saved_model.pb") == []
    assert put(out, "second", "model.keras") == []
    assert put(out, "third") == []
    assert contents(out) == {"manifest.json": b"third", "probes.npz": b"third"}


@pytest.mark.parametrize("export", ["model.keras", "saved_model/saved_model.pb"])
def test_an_export_that_was_saved_over_is_never_deleted(out, export):
    put(out, "first", export)
    (out / export).write_text("trained on")
    assert "left as it is" in put(out, "second")[0]
    assert (out / export).read_text() == "trained on"
    assert ".1.bak" in put(out, "third", export)[0]
    (out / export).write_text("trained again")
    assert ".2.bak" in put(out, "fourth", export)[0]
    assert {b"trained on", b"trained again"} < set(contents(out).values())
    assert (out / export).read_text() == "fourth"


def test_a_move_that_fails_puts_the_old_bundle_back(out, monkeypatch):
    before, rename = contents(out), Path.rename

    def fail_at_the_end(path, target):
        if path.match("new/manifest.json"):
            raise OSError("no room")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fail_at_the_end)
    with pytest.raises(Refusal, match="no room"):
        put(out, "new", "model.keras")
    assert contents(out) == before


def test_a_file_that_appears_meanwhile_is_left_alone(tmp_path):
    with pytest.raises(Refusal, match="is not a bundle"), staged(tmp_path, SOURCE, []):
        (tmp_path / "model.onnx").write_text("mine")
    assert contents(tmp_path) == {"model.onnx": b"mine"}
