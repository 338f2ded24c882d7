import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gruserve import convert_checkpoint
from gruserve.bundle import open_bundle
from gruserve.conversion.frameworks import Framework
from tests.conversion.graphs import ENCODER, assert_same, golden, graph
from tests.support.paths import CHECKPOINTS

pytestmark = pytest.mark.tensorflow
CASES = [
    "keras316-mask-zero-empty-row",
    "keras341-bidirectional-masked",
    "tf215-causal-conv",
    "tf215-float64",
    "tf2onnx-masking-stacked",
    "torch213-time-major-state-onnx",
]


def test_exports_run_whole_and_in_chunks_without_gruserve(as_worker, tmp_path):
    as_worker(Framework.TENSORFLOW)
    for case in CASES:
        (source,) = (file for file in (CHECKPOINTS / case).iterdir() if file.name not in ("case.json", "golden.npz"))
        convert_checkpoint(source, tmp_path / case, formats=["savedmodel"])
        np.savez(tmp_path / case / "given.npz", *golden(case)[0])
    script = Path(__file__).with_name("run_saved_models.py")
    subprocess.run([sys.executable, script, *(tmp_path / case for case in CASES)], check=True)
    for case in CASES:
        streams = open_bundle(tmp_path / case).manifest.signature.streams
        assert streams == ("bidirectional" not in case)
        for way in ["whole", "chunked"][: 1 + streams]:
            with np.load(tmp_path / case / f"{way}.npz") as got:
                assert_same(list(got.values()), golden(case)[1], 1e-10 if "float64" in case else 2e-5)
        content = (tmp_path / case / "saved_model" / "saved_model.pb").read_bytes()
        assert b"/device:" not in content
        assert b"Cudnn" not in content


def test_an_export_keeps_unusual_names_and_free_axes(as_worker, tmp_path):
    as_worker(Framework.TENSORFLOW)
    import tensorflow as tf

    model = graph('float[1,6,3] "Input.1:0"', 'float "/Out"', f'x = Neg("Input.1:0") {ENCODER} "/Out" = Neg(s)')
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    convert_checkpoint(tmp_path / "m.onnx", tmp_path / "bundle", formats=["savedmodel"])
    function = tf.saved_model.load(str(tmp_path / "bundle" / "saved_model")).signatures["serving_default"]
    shapes = [
        {name: spec.shape.as_list() for name, spec in side.items()}
        for side in (function.structured_input_signature[1], function.structured_outputs)
    ]
    assert shapes == [
        {"Input.1:0": [None, None, 3], "gru0_h": [None, 4]},
        {"/Out": [None, None, 4], "gru0_h_next": [None, 4]},
    ]
