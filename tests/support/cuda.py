"""What the tests of the GPU path share."""

import ctypes
import json
import shutil
from functools import cache

import h5py
import numpy as np

from tests.support.running import Case


@cache
def stand_in():
    """The library that plays CUDA and cuDNN with kernels that do nothing, if the tests run under it."""
    try:
        library = ctypes.CDLL("libcudart.so.13")
    except OSError:
        return None
    return library if hasattr(library, "stand_in_trace") else None


def write_cudnn_gru(file, features, units):
    """A CuDNNGRU as Keras 2.1 saved it, with new sizes and weights."""
    rng, scale = np.random.default_rng(units), units**-0.5
    shapes = {"kernel": (features, 3 * units), "recurrent_kernel": (units, 3 * units), "bias": (6 * units,)}
    weights = {name: rng.uniform(-scale, scale, shape).astype("float32") for name, shape in shapes.items()}
    with h5py.File(shutil.copyfile(Case("keras216-cudnn-square").source, file), "r+") as saved:
        model = json.loads(saved.attrs["model_config"])
        model["config"][0]["config"] |= {"units": units, "batch_input_shape": [None, None, features]}
        saved.attrs["model_config"] = json.dumps(model)
        group = saved["model_weights/cu_dnngru_1/cu_dnngru_1"]
        for name, array in weights.items():
            del group[f"{name}:0"]
            group[f"{name}:0"] = array
    return weights.values()
