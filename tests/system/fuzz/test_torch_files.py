"""A damaged PyTorch file is read, or refused. A whole module is also built and called."""

import io
import json
import sys
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from gruserve.conversion.frameworks import Framework, in_this_process
from gruserve.conversion.importers.onnx.sandbox import Sandbox
from gruserve.conversion.importers.request import Request
from gruserve.conversion.importers.torch.importer import import_torch
from gruserve.errors import Refusal
from tests.conversion.importers.torch.projects import LAST, WHOLE_FORMS, Project, save_whole
from tests.support.samples import rezip
from tests.system.fuzz.capped import assert_finds_nothing, try_each
from tests.system.fuzz.mutations import damage_bytes, damage_document


def damage_member(rng, data):
    """With checksums that fit, so that the damage reaches the parsers."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        name = rng.choice([name for name in archive.namelist() if name.endswith((".pkl", ".py", ".json"))])
        member = archive.read(name)
    is_document = name.endswith(".json") and rng.random() < 0.8
    member = json.dumps(damage_document(rng, json.loads(member))) if is_document else damage_bytes(rng, member)
    return rezip(io.BytesIO(data), io.BytesIO(), {name: member}).getvalue()


def target_of(form, source):
    import torch
    from safetensors.torch import save_model

    if form in WHOLE_FORMS:
        save_whole(form, source.model, source.example, source.file)
    elif form == "safetensors":
        save_model(source.model, source.file)
    else:
        torch.save(source.model.state_dict(), source.file, _use_new_zipfile_serialization=form == "zip")
    good = source.file.read_bytes()
    options = {"custom_objects": source.architecture} if form == "pickled" else {}
    options = options if form in WHOLE_FORMS else {"architecture": source.architecture, "function": "build"}

    def target(rng):
        damage = damage_member if good.startswith(b"PK") and rng.random() < 0.8 else damage_bytes
        source.file.write_bytes(damage(rng, good))
        with suppress(Refusal):
            import_torch(Request(source.file, **options), source.sandbox)

    target.__name__ = form
    return target


@pytest.mark.torch
def test_each_damaged_file_gets_a_result_or_a_refusal():
    assert_finds_nothing("test_torch_files")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, in_this_process(Framework.TORCH):
        import torch

        source = Project(torch, Path(folder), Sandbox(), LAST, "", "x", "Net(), torch.zeros(2, 5, 3)")
        forms = sys.argv[1:] or ["zip", "legacy", "safetensors", *WHOLE_FORMS]
        try_each([target_of(form, source) for form in forms], 40, 3 * 2**30)
