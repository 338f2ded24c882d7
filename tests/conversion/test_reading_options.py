"""No option is passed over. One that names nothing is refused for that, if the format takes it, or else as a whole."""

import shutil

import pytest

import gruserve
from gruserve.cli import main
from gruserve.conversion.frameworks import Framework
from gruserve.errors import Refusal
from tests.conversion.importers.saving import save
from tests.support.running import Case

# As the library's argument, on the command line, and in model.toml.
OPTIONS = {
    "state": ({"state_pairs": [("nonsense", "nothing")]}, "nonsense=nothing", '{nonsense = "nothing"}'),
    "inputs": ({"inputs": ["nonsense"]}, "nonsense", '["nonsense"]'),
    "outputs": ({"outputs": ["nonsense"]}, "nonsense", '["nonsense"]'),
    "architecture": ({"architecture": "nonsense.py:build"}, "nonsense.py:build", '"nonsense.py:build"'),
    "custom_objects": ({"custom_objects": "nonsense.py"}, "nonsense.py", '"nonsense.py"'),
}
KERAS, GRAPH = {"state", "architecture", "custom_objects"}, {"state", "inputs", "outputs"}


def case(name):
    return lambda folder: (Case(name).source, Case(name).options)


def saved_as(container):
    def make(folder):
        import tf_keras as keras

        model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2)])
        if container == "saved_model":
            model.save(folder / "saved")
            return folder / "saved", {}
        request = save(model, container, folder)
        return request.source, {"architecture": request.architecture}

    return make


def frozen_graph(folder):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        tf.tanh(tf.compat.v1.placeholder(tf.float32, [None, 3]))
    (file := folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return file, {}


# What makes a checkpoint, the framework that reads it, and the options that it takes.
FORMATS = {
    "HDF5": (case("tf215-hard-sigmoid"), None, KERAS),
    "archive": (case("keras316-stacked-cells"), None, KERAS),
    "weights": (case("keras316-merge-modes"), None, KERAS),
    "TensorFlow checkpoint": (saved_as("checkpoint"), Framework.KERAS2, KERAS),
    "SavedModel": (saved_as("saved_model"), Framework.KERAS2, KERAS | GRAPH),
    "bare SavedModel": (case("keras341-subclassed-export"), Framework.KERAS3, GRAPH | {"architecture"}),
    "frozen graph": (frozen_graph, Framework.KERAS3, GRAPH),
    "ONNX": (case("tf2onnx-initial-state"), None, GRAPH),
    "PyTorch": (case("torch213-classifier"), Framework.TORCH, {"state", "architecture"}),
}


def marked(name):
    framework = FORMATS[name][1]
    return pytest.param(name, marks=[getattr(pytest.mark, framework.extra)] if framework else [])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", list(map(marked, FORMATS)))
def test_every_option_is_read_or_refused_for_every_format(name, option, as_worker, tmp_path, monkeypatch):
    make, framework, taken = FORMATS[name]
    if framework or option == "architecture":
        as_worker(framework or (Framework.KERAS2 if name == "HDF5" else Framework.KERAS3))
    source, needed = make(tmp_path)
    with pytest.raises(Refusal, match="nonsense" if option in taken else f"--{option.replace('_', '-')}"):
        gruserve.convert_checkpoint(source, tmp_path / "bundle", **needed | OPTIONS[option][0])


@pytest.mark.parametrize("name", ["tf215-hard-sigmoid", "tf2onnx-initial-state"])
@pytest.mark.parametrize("option", ["state", "inputs", "outputs", "custom_objects"])
def test_the_command_and_model_toml_refuse_what_the_library_does(name, option, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments, flag_value, toml_value = OPTIONS[option]
    source = shutil.copy(Case(name).source, tmp_path)
    with pytest.raises(Refusal) as refusal:
        gruserve.convert_checkpoint(source, "bundle", **arguments)
    way_out = str(refusal.value).rpartition("; ")[2]
    assert main(["convert", source, "--output", "bundle", f"--{option.replace('_', '-')}", flag_value]) == 2
    assert way_out in capsys.readouterr().err
    (tmp_path / "model.toml").write_text(f"[convert]\n{option} = {toml_value}\n")
    with pytest.raises(Refusal) as from_toml:
        gruserve.convert_checkpoint(source, "bundle", allow_code=True)
    assert way_out in str(from_toml.value) or "nonsense.py" in str(from_toml.value)
