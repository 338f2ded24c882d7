from pathlib import Path

import numpy as np
import pytest

from gruserve.checkpoints.discovery import find_models
from gruserve.conversion.importers.detect import import_checkpoint
from gruserve.conversion.importers.request import Request
from gruserve.errors import Refusal
from tests.conversion.graphs import Converted, assert_same, random

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]
# Written by TensorFlow 2.22 from Keras 3.16 and tf-keras, each with an input and Keras's output for it.
SAMPLES = Path(__file__).with_name("tflite")


@pytest.fixture
def read(in_this_process, tmp_path):
    def run(content, **options):
        (file := tmp_path / "model.bin").write_bytes(content)
        return Converted(import_checkpoint(Request(file, **options)), tmp_path)

    return run


def sample(name):
    return (SAMPLES / f"{name}.tflite").read_bytes()


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("loops-masked", ["GRU", "LSTM"]),
        ("flex-lists", ["GRU", "GRU"]),
        ("unrolled", ["GRU", "GRU"]),
        ("built-in-lstm", ["LSTM"]),
    ],
)
def test_each_form_is_fused_and_streams_with_the_numbers_of_keras(read, name, nodes):
    converted = read(sample(name))
    assert [node.op_type for node in converted.model.graph.node if node.op_type in (*nodes, "Loop", "Scan")] == nodes
    assert converted.signature.inputs[0].name == "x"
    assert any("clips the memory" in warning for warning in converted.imported.warnings) == (name == "built-in-lstm")
    with np.load(SAMPLES / f"{name}.npz") as golden:
        assert_same(converted.chunked(golden["x0"]), [golden["y0"]])
    (reference,) = converted.imported.references
    x = random(1, 7, 4)
    assert_same(converted.whole(x), reference.run([x]))


def test_a_loop_that_is_not_fused_streams_though_its_body_is_fixed_to_one_row(read):
    with np.load(SAMPLES / "plain-rnn.npz") as golden:
        assert_same(read(sample("plain-rnn")).chunked(golden["x0"]), [golden["y0"]])


def test_a_file_is_found_by_its_content(tmp_path):
    (tmp_path / "wake.bin").write_bytes(sample("unrolled"))
    assert find_models(tmp_path) == {"wake": tmp_path / "wake.bin"}


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (sample("quantised"), {}, r"its recurrence is quantised at node '.*' \(FULLY_CONNECTED\)"),
        (sample("unrolled")[:3000], {}, "is damaged"),
        (sample("unrolled"), {"outputs": ("y",)}, "drop .*--outputs"),
        (sample("flex-lists").replace(b"FlexTensorListStack", b"MineTensorListStack"), {}, "is a custom operator"),
        (sample("flex-lists").replace(b"FlexTensorListStack", b"FlexTextLineDataset"), {}, "could reach files"),
    ],
    ids=["quantised", "cut short", "option", "custom", "reads files"],
)
def test_what_cannot_be_served_is_refused_by_name(read, content, options, words):
    with pytest.raises(Refusal, match=words):
        read(content, **options)
