"""Models that exist partly as code: the bundle must give the answers of the model that was saved."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from gruserve import convert_checkpoint
from gruserve.bundle import next_name, open_bundle
from gruserve.conversion.graph.saved import Era
from gruserve.conversion.importers.keras.values import leaves
from gruserve.conversion.importers.user_code import load_module
from gruserve.conversion.verify.written import open_written
from gruserve.errors import Refusal
from tests.conversion.importers.saving import randomise, save
from tests.support.samples import HDF5, architecture_of, copy_of, write_json

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]
only_keras_2 = pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
only_keras_3 = pytest.mark.parametrize("keras", ["keras"], indirect=True)

FRAMES = np.random.default_rng(0).normal(size=(3, 9, 3)).astype("float32")
FRAMES[0, :2] = FRAMES[1, 3:6] = FRAMES[2, 7:] = 0


@pytest.fixture
def code(keras, tmp_path):
    from gruserve.conversion.importers.tensorflow.user_objects import written_for

    file = copy_of(Path(__file__).with_name("users_code.py"), tmp_path)
    with written_for(Era((3 if keras.__name__ == "keras" else 2, 15, 0)), file):
        return load_module(file)


def converted(model, container, code, function=None):
    file = Path(code.__file__)
    request = save(model, container, file.parent, **({"architecture": None} if function else {}))
    architecture = f"{file}:{function}" if function else request.architecture
    convert_checkpoint(
        request.source, file.parent / "bundle", architecture=architecture, custom_objects=None if function else file
    )
    return open_bundle(file.parent / "bundle")


def assert_same_answers(bundle, model, streams=True):
    signature = bundle.manifest.signature
    assert signature.streams == streams, signature.why_not_streaming
    run = open_written(
        bundle.folder / ("model.onnx" if bundle.manifest.runtime == "onnx" else "saved_model"), signature
    )
    state = {tensor.name: np.zeros((3, *tensor.shape[1:]), tensor.dtype) for tensor in signature.state}
    replies = []
    for piece in np.split(FRAMES, [1, 4, 5, 8] if streams else [], axis=1):
        replies.append(dict(zip(signature.gives, run({signature.inputs[0].name: piece} | state), strict=True)))
        state = {name: replies[-1][next_name(name)] for name in state}
    for tensor, wanted in zip(signature.outputs, leaves(model(FRAMES)), strict=True):
        parts = [reply[tensor.name] for reply in replies]
        assert_allclose(np.concatenate(parts, 1) if tensor.time_axis else parts[-1], wanted, 2e-5, 2e-5)


def fused_nodes(bundle):
    return sum(node.op_type == "GRU" for node in onnx.load(bundle.folder / "model.onnx").graph.node)


def chain(keras, *layers, frames=None):
    y = x = keras.Input((frames, 3))
    for layer in layers:
        y = layer(y)
    return randomise(keras.Model(x, y))


@only_keras_2
def test_a_custom_layer_passes_the_mask_on_and_streams(keras, code):
    model = chain(keras, keras.layers.Masking(), code.Gate(), keras.layers.GRU(2, return_sequences=True))
    bundle = converted(model, "h5", code)
    assert_same_answers(bundle, model)
    assert fused_nodes(bundle) == 1


@only_keras_2
def test_a_custom_layer_that_reads_all_frames_gets_the_mask_and_streams(keras, code):
    layers = [keras.layers.Masking(), keras.layers.GRU(2, return_sequences=True), code.MaskedMean(name="mean")]
    assert_same_answers(converted(model := chain(keras, *layers), "saved_model", code), model)


@only_keras_2
def test_traced_framing_and_attention_stream(keras, code):
    layers = [
        keras.layers.Lambda(code.stacked, name="stacked"),
        keras.layers.GRU(2, return_sequences=True),
        code.Attend(),
    ]
    assert_same_answers(converted(model := chain(keras, *layers), "h5", code), model)


@only_keras_2
def test_a_traced_layer_that_looks_ahead_is_named(keras, code):
    model = chain(keras, keras.layers.Lambda(lambda x: x, name="detrended"), keras.layers.GRU(2))
    why = converted(model, "h5", code).manifest.signature.why_not_streaming
    assert "'detrended'" in why and "summary" in why


@only_keras_2
def test_weights_for_each_frame_fix_the_length(keras, code):
    model = chain(keras, code.StepWeights(), keras.layers.GRU(2), frames=9)
    bundle = converted(model, "checkpoint", code)
    assert bundle.manifest.signature.inputs[0].shape == ("batch", 9, 3)
    assert_same_answers(bundle, model, streams=False)


@only_keras_2
def test_a_lambda_that_takes_the_last_frame_streams_and_its_code_is_in_the_version(keras, code, tmp_path):
    model = chain(
        keras, keras.layers.GRU(2, return_sequences=True), keras.layers.Lambda(lambda x: x[:, -1], name="newest")
    )
    bundle = converted(model, "h5", code)
    assert_same_answers(bundle, model)
    (other := tmp_path / "other.py").write_text("CUSTOM_OBJECTS = {'newest': lambda x: 2 * x[:, -1]}")
    convert_checkpoint(tmp_path / "model.h5", tmp_path / "other", custom_objects=other)
    assert open_bundle(tmp_path / "other").manifest.version != bundle.manifest.version


@only_keras_2
def test_a_layer_that_mixes_rows_is_refused(keras, code):
    model = chain(keras, keras.layers.Lambda(lambda x: x, name="centred"), keras.layers.GRU(2))
    with pytest.raises(Refusal, match=r"centred.*rows of a batch"):
        converted(model, "h5", code)


@only_keras_3
def test_custom_cells_and_gate_activations_keep_their_state_under_a_mask(keras, code):
    gru = keras.layers.GRU(2, activation=code.wave, return_sequences=True, return_state=True)
    model = chain(keras, keras.layers.Masking(), keras.layers.RNN(code.LeakyCell(), return_sequences=True), gru)
    assert_same_answers(converted(model, "keras", code), model)


@only_keras_2
def test_a_custom_cell_runs_in_both_directions(keras, code):
    both = keras.layers.Bidirectional(keras.layers.RNN(code.LeakyCell(), return_sequences=True))
    model = chain(keras, keras.layers.Masking(), both)
    assert_same_answers(converted(model, "h5", code), model, streams=False)


@only_keras_2
def test_complex_state_streams_as_a_saved_model(keras, code):
    spinning = keras.layers.RNN(code.SpinningCell(), return_sequences=True, dtype="complex64")
    model = chain(keras, keras.layers.Masking(), spinning, keras.layers.GRU(2, return_sequences=True))
    bundle = converted(model, "h5", code)
    assert bundle.manifest.runtime == "savedmodel"
    assert "complex64" in [tensor.dtype for tensor in bundle.manifest.signature.state]
    assert_same_answers(bundle, model)


@only_keras_3
def test_recurrent_layers_inside_a_custom_layer_are_recovered(keras, code):
    bundle = converted(model := chain(keras, code.Block()), "keras", code)
    assert_same_answers(bundle, model)
    assert fused_nodes(bundle) == 1


def test_a_subclassed_model_is_recovered_without_an_example(keras, code):
    (model := code.Forecaster())(FRAMES)
    bundle = converted(randomise(model), "weights" if keras.__name__ == "keras" else "checkpoint", code, "forecaster")
    assert_same_answers(bundle, model)
    assert fused_nodes(bundle) == 2


@only_keras_2
def test_a_function_may_give_the_architecture(keras, code):
    model, example = code.plain()
    model(example)
    assert_same_answers(converted(randomise(model), "old_weights", code, "plain"), model)


@only_keras_3
def test_a_rare_stock_layer_is_traced(keras, code):
    model = chain(keras, keras.layers.GRU(4, return_sequences=True), keras.layers.EinsumDense("abc,cd->abd", (None, 2)))
    assert_same_answers(converted(model, "keras", code), model)


@only_keras_2
@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("TFOpLambda", {"function": "io.read_file"}),
        ("TensorFlowOpLayer", {"node_def": {"name": "read", "op": "ReadFile", "input": ["x"]}, "constants": {}}),
        ("StringLookup", {"vocabulary": "words.txt"}),
        ("Activation", {"activation": {"class_name": "function", "module": "this", "config": "s"}}),
        ("Activation", {"activation": {"class_name": "__lambda__", "config": {"value": ["4wEAAAA=", None, None]}}}),
    ],
)
def test_a_config_cannot_reach_code_or_files(keras, class_name, config, tmp_path, capsys):
    entry = architecture_of(HDF5)
    added = {"class_name": class_name, "config": config | {"name": "bad"}}
    entry["config"]["layers"].append(added | {"inbound_nodes": [entry["config"]["output_layers"][:1]]})
    entry["config"]["output_layers"] = [["bad", 0, 0]]
    reason = "given as a list" if class_name == "StringLookup" else "pure arithmetic|from outside|not part of Keras"
    with pytest.raises(Refusal, match=f"'bad'.*({reason})"):
        convert_checkpoint(HDF5, tmp_path / "bundle", architecture=write_json(tmp_path / "a.json", entry))
    assert "Zen" not in capsys.readouterr().out
