"""`WEIGHTS X Y DEVICE SECONDS` prints the median seconds of PyTorch's GRU on Keras's weights, and saves its answer.

On a GPU that is a call to cuDNN, with TF32 off. The frames are on the device already, and the outputs stay there.
"""

import statistics
import sys
import time

import numpy as np
import torch

LEAST_CALLS = 2


def in_pytorchs_order(weight: np.ndarray) -> torch.Tensor:
    update, reset, candidate = np.split(weight.T, 3)
    return torch.from_numpy(np.concatenate([reset, update, candidate]))


def build(layers: list[list[np.ndarray]]) -> torch.nn.GRU:
    gru = torch.nn.GRU(len(layers[0][0]), len(layers[0][1]), len(layers), batch_first=True)
    weights = [weight for kernel, recurrent, biases in layers for weight in (kernel, recurrent, *biases)]
    gru.load_state_dict(dict(zip(gru.state_dict(), map(in_pytorchs_order, weights), strict=True)))
    return gru.eval()


@torch.no_grad()
def main(weights: str, given: str, answered: str, device: str, seconds: str) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    *recurrent, kernel, bias = np.load(weights).values()
    gru = build([recurrent[start : start + 3] for start in range(0, len(recurrent), 3)]).to(device)
    x, times = torch.from_numpy(np.load(given)).to(device), []
    if x.is_cuda and not torch.backends.cudnn.is_acceptable(x):
        sys.exit("this PyTorch does not use cuDNN")
    while len(times) < LEAST_CALLS or sum(times[1:]) < float(seconds):
        start_s = time.perf_counter()
        _, states = gru(x)
        if x.is_cuda:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start_s)
    np.save(answered, states[-1].cpu().numpy() @ kernel + bias)
    print(statistics.median(times[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
