import subprocess
import sys

import pytest

# TensorFlow stays out of the process that runs the other tests.
SCRIPT = """
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from gruserve.bundle import Layer
from gruserve.bundle import Manifest
from gruserve.bundle import Origin
from gruserve.bundle import Signature
from gruserve.bundle import Tensor
from gruserve.bundle import write_manifest
from gruserve.engine.device import Device
from gruserve.engine.model import load_model
from gruserve.errors import BadInput
from gruserve.errors import Refusal

folder, module = Path(sys.argv[1]), tf.Module()
module.turn = tf.Variable(1j, dtype=tf.complex64)

@tf.function(input_signature=[tf.TensorSpec([None, None], name="x"), tf.TensorSpec([None], tf.complex64, name="z")])
def serve(x, z):
    z = z + module.turn * tf.cast(tf.reduce_sum(x, 1), tf.complex64)
    return {"z_next": z, "y": tf.math.imag(z)}

tf.saved_model.save(module, folder / "saved_model", serve)
x = np.array([[1, 2], [3, 4]], "float32")
np.savez(folder / "probes.npz", in0=x, out0=x.sum(1))
inputs, outputs = (Tensor("x", "float32", ("batch", "time")),), (Tensor("y", "float32", ("batch",)),)
signature = Signature(inputs, outputs, (Tensor("z", "complex64", ("batch",)),))
layers = (Layer("cell", "RNN", recurrent=True),)
write_manifest(folder, Manifest(1, "0" * 16, Origin("SavedModel", "a test"), signature, layers, 1, 2e-5, "savedmodel"))

model = load_model("complex", folder, Device(0))
assert (model.device, model.placement) == ("cpu", {"cell": "cpu"})
_, z = model.run({"x": x} | model.zero_state(2))
y, z = model.run({"x": x[:, :1], "z": z})
assert (y.tolist(), z.tolist(), z.dtype, z.flags.writeable) == ([4, 10], [4j, 10j], np.complex64, True)
with pytest.raises(BadInput):
    model.run({"x": x} | model.zero_state(3))

(folder / "saved_model" / "saved_model.pb").write_bytes(b"half")
with pytest.raises(Refusal, match="is damaged"):
    load_model("complex", folder)
"""


@pytest.mark.tensorflow
def test_a_saved_model_streams_its_complex_state_on_the_cpu(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
