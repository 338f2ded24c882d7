import gzip
import json
import os
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest

from tests.support.paths import ROOT
from tests.support.samples import (
    ARCHIVE,
    CHECKPOINTS,
    HDF5,
    architecture_of,
    copy_of,
    read,
    refusal_of,
    rezip,
    weights_in,
    write_json,
)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (bytes(9000), "zeros"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html><body>Not found", "HTML"),
        (b"\x89PNG\r\n\x1a\n" + bytes(40), "image"),
        (b"\xff\xd8\xff\xe0\x00\x10JFIF", "image"),
        *[(pickle.dumps({"weights": [1.0]}, protocol), "pickle") for protocol in (0, 2, 5)],
        (gzip.compress(b"model", mtime=0), "unpack"),
        (b"time,value\n1,2\n", "text"),
        (json.dumps(architecture_of(HDF5)).encode(), "--architecture"),
        (HDF5.read_bytes()[:5000], "truncated"),
        (ARCHIVE.read_bytes()[:5000], "truncated"),
        (np.random.default_rng(0).bytes(500), "no known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named_for_what_it_is(content, words, tmp_path):
    (file := tmp_path / "model.h5").write_bytes(content)
    message = refusal_of(file)
    assert str(file) in message
    assert words in message.replace(str(file), "")


def test_formats_are_told_by_content(tmp_path):
    for sample, name in ((HDF5, "a.keras"), (ARCHIVE, "b.h5"), (HDF5, "c")):
        (tmp_path / name).write_bytes(sample.read_bytes())
        assert weights_in(read(tmp_path / name)) == weights_in(read(sample))


def test_missing_paths_and_pipes_are_refused_without_waiting(tmp_path):
    assert "does not exist" in refusal_of(tmp_path / "absent.h5")
    assert "holds no checkpoint" in refusal_of(tmp_path)
    os.mkfifo(tmp_path / "pipe.h5")
    assert "not a regular file" in refusal_of(tmp_path / "pipe.h5")
    assert "not a regular file" in refusal_of(HDF5, tmp_path / "pipe.h5")


def test_hdf5_of_other_data_lists_what_it_holds(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["readings"] = np.zeros(3)
    assert "no Keras weights (it holds readings)" in refusal_of(tmp_path / "data.h5")


def test_a_hole_of_zeros_does_not_hang_the_reader(tmp_path):
    content = bytearray(HDF5.read_bytes())
    start = content.index(b"GCOL") + 16
    content[start : start + 512] = bytes(512)
    (tmp_path / "model.h5").write_bytes(content)
    assert "damaged" in refusal_of(tmp_path / "model.h5")


def link(file, path, shape, outside):
    file[path] = h5py.ExternalLink(str(outside), "values")


def raw_storage(file, path, shape, outside):
    file.create_dataset(path, shape, "f4", external=[(str(outside), 0, h5py.h5f.UNLIMITED)])


def virtual(file, path, shape, outside):
    layout = h5py.VirtualLayout(shape, "f4")
    layout[...] = h5py.VirtualSource(str(outside), "values", shape)
    file.create_virtual_dataset(path, layout)


def plug_in(file, path, shape, outside):
    file.create_dataset(path, shape, "f4", compression=32001, allow_unknown_filter=True)


def huge(file, path, shape, outside):
    file.create_dataset(path, (2**20, 2**20), "f4", chunks=(64, 64), compression="gzip")


def unwritten(file, path, shape, outside):
    file.create_dataset(path, shape, "f4")


def text(file, path, shape, outside):
    file[path] = "words"


@pytest.mark.parametrize(
    ("replace", "words"),
    [
        (link, "external link"),
        (raw_storage, "external file"),
        (virtual, "external file"),
        (plug_in, "filter plug-in"),
        (huge, "past the limit"),
        (unwritten, "never written"),
        (text, "not as numbers"),
    ],
)
def test_a_weight_must_be_numbers_inside_the_file(replace, words, tmp_path):
    with h5py.File(model := copy_of(HDF5, tmp_path), "r+") as file, h5py.File(tmp_path / "other.h5", "w") as other:
        path = "model_weights/gru/" + file["model_weights/gru"].attrs["weight_names"][0]
        other["values"] = values = file[path][()]
        del file[path]
        replace(file, path, values.shape, tmp_path / "other.h5")
    assert words in refusal_of(model)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"../escape.txt": b"x"}, "outside the archive"),
        ({"assets/padding": bytes(80 * 2**20)}, "past the limit"),
        ({"config.json": b"[" * 5000 + b"]" * 5000}, "nested deeper"),
        ({"config.json": b'{"class_name": "Seq'}, "broken JSON"),
        ({"model.weights.h5": None}, "without its model.weights.h5"),
        ({"model.weights.h5": None, "model.weights.npz": b"x"}, "pickles"),
        ({"model.weights.h5": b"junk"}, "damaged"),
        ({"metadata.json": b'{"keras_version": "4.0.0"}'}, "only Keras 1 to 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused(changes, words, tmp_path):
    message = refusal_of(rezip(ARCHIVE, tmp_path / "model.keras", changes))
    assert words in message
    assert "model.keras" in message
    assert [file.name for file in tmp_path.iterdir()] == ["model.keras"]


def test_shards_outside_the_folder_are_not_read(tmp_path):
    (tmp_path / "inner").mkdir()
    copy_of(CHECKPOINTS / "keras316-no-bias" / "model.weights.h5", tmp_path)
    index = write_json(tmp_path / "inner" / "model.weights.json", {"weight_map": {"/vars": "../model.weights.h5"}})
    assert "outside its folder" in refusal_of(index, CHECKPOINTS / "keras316-no-bias" / "architecture.json")


def test_nesting_and_cycles_are_refused(tmp_path):
    entry = {"class_name": "Dense", "config": {"name": "dense"}}
    for _ in range(20):
        entry = {"class_name": "Sequential", "config": [entry]}
    assert "deeper than the limit" in refusal_of(HDF5, write_json(tmp_path / "deep.json", entry))
    entry = architecture_of(HDF5)
    last = entry["config"]["layers"][-1]
    last["inbound_nodes"] = [[[last["name"], 0, 0, {}]]]
    assert "to itself" in refusal_of(HDF5, write_json(tmp_path / "cycle.json", entry))


def test_stored_code_is_refused_by_name_with_no_framework_loaded(tmp_path):
    entry = architecture_of(HDF5)
    last = entry["config"]["output_layers"][0]
    config = {"name": "square", "function": ["4wEAAAA=", None, None], "module": "this"}
    entry["config"]["layers"] += [{"class_name": "Lambda", "config": config, "inbound_nodes": [[last]]}]
    entry["config"]["output_layers"] = [["square", 0, 0]]
    script = (
        "import sys, pathlib; from tests.support.samples import HDF5, refusal_of;"
        "print(refusal_of(HDF5, pathlib.Path(sys.argv[1])), {'this', 'keras', 'tensorflow'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write_json(tmp_path / "lambda.json", entry)]
    said = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    assert "'square' (Lambda)" in said
    assert "--custom-objects" in said
    assert said.endswith("set()\n")
