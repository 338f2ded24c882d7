"""An architecture file, a module of it with weights of its own, and the ways in which people save that."""

import textwrap
from importlib import import_module

from gruserve.conversion.importers.request import Request
from gruserve.conversion.importers.torch.importer import import_torch
from gruserve.conversion.importers.user_code import call_architecture
from tests.conversion.graphs import Converted

ARCHITECTURE = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4, batch_first=True)
        self.fc = nn.Linear(4, 1)
        {layers}

    def forward(self, {arguments}):
{forward}


def build():
    return {built}
"""
LAST = "return self.fc(self.gru(x)[0][:, -1])"
CELL = "self.cell = nn.GRUCell(3, 4); "
WHOLE_FORMS = ["pickled", "scripted", "traced", "exported"]


def save_whole(form, model, example, file):
    import torch

    example = example if isinstance(example, tuple) else (example,)
    if form == "pickled":
        torch.save(model, file)
    elif form == "scripted":  # Newer versions have these only in private modules.
        import_module("torch.jit._script").script(model).save(file)
    elif form == "traced":
        import_module("torch.jit._trace").trace(model, example, check_trace=False).save(file)
    else:
        with file.open("wb") as stream:
            torch.export.save(torch.export.export(model, example), stream)


class Project:
    def __init__(self, torch, folder, sandbox, forward, layers, arguments, built):
        self.torch, self.folder, self.sandbox = torch, folder, sandbox
        self.architecture, self.file = folder / "architecture.py", folder / "model.pt"
        body = textwrap.indent(textwrap.dedent(forward), " " * 8)
        self.architecture.write_text(ARCHITECTURE.format(forward=body, layers=layers, arguments=arguments, built=built))
        torch.manual_seed(7)
        self.model, self.example = call_architecture(self.architecture, "build")
        torch.save(self.model.eval().state_dict(), self.file)

    def convert(self, **options):
        return self.open(architecture=self.architecture, function="build", **options)

    def open(self, **options):
        return Converted(import_torch(Request(self.file, **options), self.sandbox), self.folder)

    def convert_whole(self, form):
        save_whole(form, self.model, self.example, self.file)
        return self.open(custom_objects=self.architecture if form == "pickled" else None)

    def __call__(self, *arrays):
        with self.torch.no_grad():
            return [self.model(*map(self.torch.tensor, arrays)).numpy().copy()]
