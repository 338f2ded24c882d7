"""Runs exported SavedModels whole and in chunks with TensorFlow alone: python run_saved_models.py BUNDLE..."""

import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

sys.modules["gruserve"] = None


def run(function, signature, arrays, cuts):
    inputs, outputs = signature["inputs"], signature["outputs"]
    rows = arrays[0].shape[inputs[0]["shape"].index("batch")]
    state = {each["name"]: np.zeros([rows, *each["shape"][1:]], each["dtype"]) for each in signature.get("state", [])}
    steps = []
    for start, end in pairwise([0, *cuts, None]):
        feeds = {
            each["name"]: x[tuple(slice(start, end) if axis == "time" else slice(None) for axis in each["shape"])]
            for each, x in zip(inputs, arrays, strict=True)
        }
        steps.append(function(**feeds, **state))
        state = {name: steps[-1][f"{name}_next"] for name in state}
    for each in outputs:
        parts = [step[each["name"]].numpy() for step in steps]
        yield np.concatenate(parts, each["shape"].index("time")) if "time" in each["shape"] else parts[-1]


if __name__ == "__main__":
    import tensorflow as tf

    for bundle in map(Path, sys.argv[1:]):
        signature = json.loads((bundle / "manifest.json").read_text())["signature"]
        loaded = tf.saved_model.load(str(bundle / "saved_model"))
        given = np.load(bundle / "given.npz").values()
        arrays = [x.astype(each["dtype"]) for each, x in zip(signature["inputs"], given, strict=True)]
        for name, cuts in {"whole": [], "chunked": [1, 3, 4]}.items():
            if not cuts or "why_not_streaming" not in signature:
                np.savez(bundle / name, *run(loaded.signatures["serving_default"], signature, arrays, cuts))
