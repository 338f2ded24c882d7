"""The sample checkpoints, and ways to alter copies of them."""

import json
import shutil
import zipfile
from pathlib import Path

import h5py
import pytest

from gruserve.conversion.graph.saved import every_layer
from gruserve.conversion.importers.detect import import_checkpoint
from gruserve.conversion.importers.request import Request
from gruserve.errors import Refusal
from tests.support.paths import CHECKPOINTS

HDF5 = CHECKPOINTS / "tf215-hard-sigmoid" / "model.h5"
ARCHIVE = CHECKPOINTS / "keras316-stacked-cells" / "model.keras"
TREE = CHECKPOINTS / "keras316-merge-modes"


def read(source, architecture=None):
    return import_checkpoint(Request(source, architecture)).model


def weights_in(saved):
    return [weight.tolist() for layer in every_layer(saved.network.layers) for weight in layer.weights]


def refusal_of(source, architecture=None):
    with pytest.raises(Refusal) as caught:
        read(source, architecture)
    return str(caught.value)


def copy_of(file, folder):
    return Path(shutil.copyfile(file, folder / file.name))


def architecture_of(file):
    with h5py.File(file) as stored:
        return json.loads(stored.attrs["model_config"])


def write_json(file, document):
    file.write_text(json.dumps(document))
    return file


def rezip(archive, target, changes):
    """A member that `changes` maps to None is left out."""
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | changes).items():
            if content is not None:
                new.writestr(name, content)
    return target
