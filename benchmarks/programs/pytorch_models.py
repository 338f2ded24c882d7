"""Keras's weights as PyTorch modules. `WEIGHTS FORM BUNDLE` converts one of them."""

import os
import sys

import numpy as np
import torch
from pytorch_gru import build


class Layer(torch.nn.Module):
    def __init__(self, weights: str) -> None:
        super().__init__()
        *recurrent, kernel, bias = np.load(weights).values()
        self.gru = build([recurrent[start : start + 3] for start in range(0, len(recurrent), 3)])
        self.dense = torch.nn.Linear(*kernel.shape)
        self.dense.load_state_dict({"weight": torch.from_numpy(kernel.T), "bias": torch.from_numpy(bias)})

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"y": self.dense(self.gru(x)[1][-1])}


class Loop(torch.nn.Module):
    def __init__(self, weights: str) -> None:
        super().__init__()
        layer = Layer(weights)
        self.cells, self.dense = torch.nn.ModuleList(), layer.dense
        for own in layer.gru.all_weights:
            self.cells.append(cell := torch.nn.GRUCell(own[0].shape[1], layer.gru.hidden_size))
            cell.load_state_dict(dict(zip(cell.state_dict(), own, strict=True)))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        states = [None] * len(self.cells)
        for h in x.unbind(1):
            for number, cell in enumerate(self.cells):
                h = states[number] = cell(h, states[number])
        return {"y": self.dense(h)}


class PeerModel:
    """As that of peer_model.py, for steps of one session, in PyTorch itself."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self.model = Layer(os.environ["PEER_WEIGHTS"]).eval()
        self.states: dict[int, torch.Tensor] = {}

    @torch.inference_mode()
    def step(self, sessions: list[int], x: np.ndarray) -> np.ndarray:
        _, state = self.model.gru(torch.from_numpy(x), self.states.get(sessions[0]))
        self.states[sessions[0]] = state
        return self.model.dense(state[-1]).numpy()


if __name__ == "__main__":
    import gruserve

    weights, form, bundle = sys.argv[1:]
    gruserve.export({"nn.GRU": Layer, "GRUCell": Loop}[form](weights), torch.zeros(2, 5, 32), bundle)
