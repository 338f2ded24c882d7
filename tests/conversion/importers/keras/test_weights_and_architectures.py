import json

import h5py
import numpy as np
import pytest

from gruserve.conversion.graph.saved import Era, Ref
from tests.support.samples import (
    CHECKPOINTS,
    HDF5,
    TREE,
    architecture_of,
    copy_of,
    read,
    refusal_of,
    weights_in,
    write_json,
)


@pytest.mark.parametrize(
    ("file", "era"),
    [
        ("keras122-defaults/model.h5", Era((1, 2, 2))),
        ("keras224-one-unit/model.h5", Era((2, 2, 4))),
        ("tf23-relu/model.h5", Era((2, 4, 0), tf_keras=True)),
        ("tf215-hard-sigmoid-zip/model.keras", Era((2, 15, 0), tf_keras=True)),
        ("keras316-hard-sigmoid-legacy-h5/model.h5", Era((3, 16, 0))),
    ],
)
def test_the_era_comes_from_the_stamp(file, era):
    assert read(CHECKPOINTS / file).era == era


def test_an_early_keras_3_is_recognised_from_its_json():
    case = CHECKPOINTS / "keras341-normalised-residual"
    assert read(case / "model.weights.h5", case / "architecture.json").era == Era((3, 4, 0), is_exact=False)


def test_the_weights_decide_the_era_and_a_disagreement_is_reported(tmp_path):
    saved = read(HDF5, write_json(tmp_path / "new.json", architecture_of(HDF5) | {"keras_version": "3.4.1"}))
    assert saved.era.major == 2
    assert "Keras 3.4.1" in saved.warnings[0]


def test_hard_sigmoid_is_refused_when_nothing_tells_the_era(tmp_path):
    with h5py.File(weights := tmp_path / "model.weights.h5", "w") as file:
        for index, shape in enumerate([(2, 3), (1, 3), (2, 3)]):
            file[f"layers/gru/cell/vars/{index}"] = np.ones(shape, "f4")
    layer = {"class_name": "GRU", "config": {"name": "gru", "units": 1, "recurrent_activation": "hard_sigmoid"}}
    entry = {"class_name": "Sequential", "config": {"layers": [layer]}}
    assert "keras_version" in refusal_of(weights, write_json(tmp_path / "a.json", entry))
    assert read(weights, write_json(tmp_path / "a.json", entry | {"keras_version": "2.13.1"})).era.tf_keras


@pytest.mark.parametrize("encode", [json.dumps, lambda text: "\ufeff" + text, lambda text: text.replace(", ", ",\r\n")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_architecture_may_be_written_as_people_write_it(encode, encoding, tmp_path):
    text = encode(json.dumps(architecture_of(HDF5)))
    (tmp_path / "a.json").write_bytes((text.lstrip("\ufeff") if encoding == "utf-16" else text).encode(encoding))
    assert weights_in(read(HDF5, tmp_path / "a.json")) == weights_in(read(HDF5))


def test_paths_from_windows_and_from_keras_2_12_are_read(tmp_path):
    with h5py.File(TREE / "model.weights.h5") as old, h5py.File(tmp_path / "old.weights.h5", "w") as new:

        def copy(path, item):
            if isinstance(item, h5py.Dataset):
                owner, index = path.replace("layers", "_layer_checkpoint_dependencies").split("/vars/")
                new[owner.replace("/", "\\") + f"/vars/{index}"] = item[()]

        old.visititems(copy)
        new["optimizer/vars/0"] = new["metrics\\mean/vars/0"] = 1.0
    architecture = TREE / "architecture.json"
    wanted = weights_in(read(TREE / "model.weights.h5", architecture))
    assert weights_in(read(tmp_path / "old.weights.h5", architecture)) == wanted


def test_a_weight_left_over_or_missing_is_refused(tmp_path):
    weights, architecture = copy_of(TREE / "model.weights.h5", tmp_path), TREE / "architecture.json"
    with h5py.File(weights, "r+") as file:
        file["layers/dense_9/vars/0"] = np.ones((2, 2))
    assert "layers/dense_9/vars/0" in refusal_of(weights, architecture)
    with h5py.File(weights, "r+") as file:
        del file["layers/dense_9"], file["layers/bidirectional/forward_layer"]
    assert "0 weights at 'layers/bidirectional/forward_layer'" in refusal_of(weights, architecture)
    other = CHECKPOINTS / "keras216-cudnn-bigru-weights-alone" / "weights.h5"
    assert "but the architecture has" in refusal_of(other, write_json(tmp_path / "a.json", architecture_of(HDF5)))


def test_a_long_list_of_names_is_read_from_its_chunks(tmp_path):
    with h5py.File(model := copy_of(HDF5, tmp_path), "r+") as file:
        attributes = file["model_weights"].attrs
        names = list(attributes.pop("layer_names"))
        attributes["layer_names0"], attributes["layer_names1"] = names[:1], names[1:]
    assert weights_in(read(model)) == weights_in(read(HDF5))


def test_keras_1_may_start_a_sequential_model_by_merging_others(tmp_path):
    def dense(name, **config):
        return {"class_name": "Dense", "config": {"name": name, "output_dim": 2, "bias": False, **config}}

    branches = [{"class_name": "Sequential", "config": [dense(name, batch_input_shape=[None, 2])]} for name in "ba"]
    merge = {"class_name": "Merge", "config": {"name": "merge", "mode": "sum", "layers": branches}}
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file.attrs["layer_names"] = [b"b", b"a", b"top"]
        for value, name in enumerate(["b", "a", "top"]):
            file[f"{name}/{name}_W"] = np.full((2, 2), value, "f4")
            file[name].attrs["weight_names"] = [f"{name}_W".encode()]
    entry = {"class_name": "Sequential", "config": [merge, dense("top")]}
    saved = read(tmp_path / "weights.h5", write_json(tmp_path / "a.json", entry))
    assert saved.era == Era((1, 2, 2), backend="theano")
    assert [item.name for item in saved.network.inputs] == ["b_input", "a_input"]
    assert saved.network.calls[2].args == ([Ref(0), Ref(1)],)
    assert [weight[0][0] for weight in weights_in(saved)] == [0, 1, 2]


def draft_for(weights):
    message = refusal_of(weights)
    assert "--architecture" in message
    return json.loads(message[message.index("\n") :])


def test_weights_alone_get_a_draft_that_is_json():
    draft = draft_for(CHECKPOINTS / "keras216-cudnn-bigru-weights-alone" / "weights.h5")
    real = json.loads((CHECKPOINTS / "keras216-cudnn-bigru-weights-cudnn-json" / "architecture.json").read_text())
    weighted = [
        layer for layer in real["config"]["layers"] if layer["class_name"] in ("Embedding", "Bidirectional", "Dense")
    ]
    assert draft["keras_version"] == "2.1.6"
    for drafted, layer in zip(draft["config"]["layers"], weighted, strict=True):
        assert drafted["class_name"] == layer["class_name"]
        drafted, layer = (entry["config"].get("layer", entry) for entry in (drafted, layer))
        assert drafted["class_name"] == layer["class_name"]
        assert drafted["config"].get("units") == layer["config"].get("units")


def test_a_draft_from_attribute_paths_leaves_open_what_shapes_cannot_show():
    first = draft_for(CHECKPOINTS / "keras316-no-bias" / "model.weights.h5")["config"]["layers"][0]
    assert (first["class_name"], first["config"]["use_bias"], first["config"]["reset_after"]) == ("GRU", False, "?")
