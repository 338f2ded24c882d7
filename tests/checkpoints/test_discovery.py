import pytest

from gruserve.checkpoints.content import TABLE_MAGIC
from gruserve.checkpoints.discovery import files_of, find_models
from gruserve.errors import Refusal
from tests.support.samples import ARCHIVE, HDF5, read, refusal_of, weights_in


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_a_folder_lists_its_models_and_nothing_else(tmp_path):
    models = {
        "plain": ("plain.h5", HDF5.read_bytes()),
        "odd": ("odd.net", HDF5.read_bytes()),
        "tuned": ("tuned.weights.h5", HDF5.read_bytes()),
        "half": ("half.keras", ARCHIVE.read_bytes()[:100]),
        "pointer": ("pointer.onnx", b"version https://git-lfs.github.com/spec/v1\n"),
        "load": ("load/best.keras", ARCHIVE.read_bytes()),
        "run": ("run/ckpt-2.index", TABLE_MAGIC),
    }
    others = ["README.md", "train.py", "load/model.toml", "load/scaler.json", "data.csv", "empty/notes.txt"]
    others += [".hidden.h5", "next.h5.part", "run/ckpt-2.data-00000-of-00001", "run/ckpt-1.index"]
    others += ["exported/saved_model.pb", "exported/variables/variables.index", "made/manifest.json", "made/probes.npz"]
    lay_out(tmp_path, dict(models.values()) | dict.fromkeys(others, b"x"))
    lay_out(
        tmp_path, {"run/checkpoint": b'model_checkpoint_path: "/elsewhere/ckpt-2"\n', "scaler.pkl": b"\x80\x04K\x01."}
    )
    wanted = {name: tmp_path / file for name, (file, _) in models.items()}
    assert find_models(tmp_path) == wanted | {"exported": tmp_path / "exported", "made": tmp_path / "made"}
    assert [file.name for file in files_of(wanted["run"])] == ["ckpt-2.data-00000-of-00001", "ckpt-2.index"]
    assert find_models(tmp_path / "run" / "ckpt-2") == {"ckpt-2": tmp_path / "run" / "ckpt-2"}


def test_models_of_one_stem_are_told_apart(tmp_path):
    lay_out(tmp_path, {"model.h5": HDF5.read_bytes(), "model.keras": ARCHIVE.read_bytes()})
    assert list(find_models(tmp_path)) == ["model.h5", "model.keras"]
    assert "2 checkpoints (model.h5, model.keras)" in refusal_of(tmp_path)


def test_a_folder_of_one_checkpoint_stands_for_it(tmp_path):
    lay_out(tmp_path, {"best.h5": HDF5.read_bytes(), "README.md": b"# A model"})
    assert weights_in(read(tmp_path)) == weights_in(read(HDF5))


def test_a_missing_path_is_refused(tmp_path):
    with pytest.raises(Refusal, match="does not exist"):
        find_models(tmp_path / "absent")
