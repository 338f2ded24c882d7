import json
import subprocess
import sys

import numpy as np
import pytest

from gruserve import convert_checkpoint
from gruserve.errors import Refusal
from tests.support.running import Case, assert_close

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]
CASES = [
    "keras122-defaults", "keras216-cudnn-bigru-whole", "keras224-bidirectional-masked", "keras224-cudnn-stateful",
    "keras224-cudnn-timedistributed", "keras224-initial-state-masked", "keras316-multi-input-output", "tf215-float64",
    "tf215-time-major", "tf215-zero-output-for-mask",
]  # fmt: skip
STOCK_KERAS = """
import json, sys
sys.modules["gruserve"] = None
import keras, numpy as np
for folder in sys.argv[1:]:
    model = keras.saving.load_model(folder + "/model.keras")
    inputs = list(np.load(folder + "/inputs.npz").values())
    model(inputs if inputs[1:] else inputs[0])
    np.savez(folder + "/outputs.npz", *keras.tree.flatten(model(inputs if inputs[1:] else inputs[0])))
    print(json.dumps([[x.name for x in model.inputs], model.output_names, model.inputs[0].shape[:2]]))
"""


def test_stock_keras_gives_the_sources_numbers_on_every_call(tmp_path, in_this_process):
    cases = list(map(Case, CASES))
    models = [case.convert(tmp_path / case.name, formats=["keras"]) for case in cases]
    for case, model in zip(cases, models, strict=True):
        np.savez(model.folder / "inputs.npz", *model.typed(case.golden("x")))

    command = [sys.executable, "-c", STOCK_KERAS, *(model.folder for model in models)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()

    for case, model, line in zip(cases, models, lines, strict=True):
        with np.load(model.folder / "outputs.npz") as outputs:
            assert_close(list(outputs.values()), case.golden("y"), 2 * case.info["tolerance"])
        names = [[tensor.name for tensor in tensors] for tensors in (model.signature.inputs, model.signature.outputs)]
        assert json.loads(line) == [*names, [None, None]]


def test_a_foreign_graph_has_no_keras_form(tmp_path):
    with pytest.raises(Refusal, match="--format keras is not possible"):
        convert_checkpoint(Case("torch213-last-step-onnx").source, tmp_path / "bundle", formats=["keras"])
