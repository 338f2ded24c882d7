"""Chooses where models run. A GPU counts only once a GRU has really run on it."""

import contextlib
import ctypes
import io
import logging
import os
import re
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort

from gruserve.errors import Refusal

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
INSTALL_LIBRARIES = 'in a checkout of gruserve, run: pip install ".[gpu]"'
FATAL_ONLY = 4
FUSED_OPS = frozenset({"GRU", "LSTM", "RNN"})
RECURRENT_OPS = FUSED_OPS | {"Scan", "Loop"}

log = logging.getLogger("gruserve.engine")


@dataclass(frozen=True)
class Device:
    """`required` is false for a GPU that `auto` took: a model that fails or is slower there then runs on the CPU."""

    gpu: int | None = None
    required: bool = True

    def __str__(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    @property
    def providers(self) -> list[tuple[str, dict[str, str]]]:
        if self.gpu is None:
            return [(CPU_PROVIDER, {})]
        # The default search benchmarks every convolution again for each new batch size and length.
        cuda = {"device_id": str(self.gpu), "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
        return [(CUDA_PROVIDER, cuda), (CPU_PROVIDER, {})]

    def select(self) -> None:
        """A thread starts on GPU 0, and a copy that it made there would leave a context of hundreds of megabytes."""
        if self.gpu is not None:
            _load_runtime().cudaSetDevice(self.gpu)


CPU = Device()


def parse_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", text):
        raise ValueError(f"{text!r} is not a device; give auto, cpu, cuda or cuda:N")
    return text


def choose_device(wanted: str) -> Device:
    try:
        kind, _, number = parse_device(wanted).partition(":")
    except ValueError as error:
        raise Refusal(str(error)) from error
    if kind == "auto":
        return _first_that_works()
    device = CPU if kind == "cpu" else Device(int(number or 0))
    if device.gpu is not None:
        try:
            if device.gpu >= (count := _count_gpus()):
                raise Refusal(f"CUDA sees {count} GPU(s), numbered from 0; choose one of those")
            _try_out(device)
        except Refusal as error:
            raise Refusal(f"can't run on {wanted}: {error}. To do without a GPU, use --device cpu") from error
    log.info("running on %s", device)
    return device


def open_session(graph: str | bytes, device: Device, threads: int = 1) -> Any:
    """An onnxruntime session that is on `device` and never leaves it."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Neither makes a call faster. The arena keeps its peak for ever, and a pattern is kept for every new input shape.
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    # Failures come back as exceptions; its own log would repeat them, with values from the request.
    options.log_severity_level = FATAL_ONLY
    if device.gpu is not None:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(
        graph, options, providers=device.providers, enable_fallback=False, read_config_from_model=False
    )
    if device.gpu is not None and CUDA_PROVIDER not in session.get_providers():
        raise Refusal("onnxruntime could not start its CUDA provider")
    return session


def _first_that_works() -> Device:
    try:
        count = _count_gpus()
    except Refusal as error:
        log.info("running on cpu, since %s", str(error).partition(";")[0])
        return CPU
    for number in range(count):
        device = Device(number, required=False)
        try:
            _try_out(device)
        except Refusal as error:
            log.warning("can't run on %s: %s", device, error)
        else:
            log.info("running on %s", device)
            return device
    log.warning("running on cpu, since no GPU works")
    return CPU


def _count_gpus() -> int:
    """Asks the driver, which is quick and says why; onnxruntime lists its CUDA provider with or without a GPU."""
    if CUDA_PROVIDER not in ort.get_available_providers():
        raise Refusal("this onnxruntime was built without CUDA; replace it with onnxruntime-gpu")
    # Unlike the provider's option, this reaches every call into cuDNN and cuBLAS.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    try:
        driver = _load_driver()
    except OSError as error:
        raise Refusal("no NVIDIA driver was found; install one, or start the container with --gpus all") from error
    count, name = ctypes.c_int(0), ctypes.c_char_p()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):
        driver.cuGetErrorName(status, ctypes.pointer(name))
    if status or not count.value:
        cause = name.value.decode() if name.value else f"status {status}"
        raise Refusal(f"the NVIDIA driver offers no GPU ({cause}); check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return count.value


def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def _load_runtime() -> ctypes.CDLL:
    major = ort.cuda_version.partition(".")[0]
    return ctypes.CDLL(f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}")


def _try_out(device: Device) -> None:
    # The provider's warnings would go to standard error, in a format of their own.
    ort.set_default_logger_severity(FATAL_ONLY)
    # preload_dlls prints its failures instead of raising them.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    try:
        open_session(_one_gru(), device).run(None, {"frames": np.ones((1, 1, 1), np.float32)})
    except Exception as error:  # onnxruntime's errors share no other base.
        if missing := re.findall(r"Failed to load (\S+):", printed.getvalue()):
            raise Refusal(f"CUDA libraries are missing ({', '.join(missing)}); {INSTALL_LIBRARIES}") from error
        raise Refusal(
            f"a trial GRU failed ({error}); check that the driver supports CUDA {ort.cuda_version}, that docs/gpu.md "
            f"lists the GPU and it has free memory, and, for the matching libraries, {INSTALL_LIBRARIES}"
        ) from error


def _one_gru() -> bytes:
    """The GRU tries cuDNN. The Tanh tries onnxruntime's own kernels, which are built for fewer cards."""
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        trial (float[1, 1, 1] frames) => (float[1, 1, 1, 1] outputs) <float[1, 3, 1] weights = {0.1, 0.2, 0.3}> {
            states = GRU <hidden_size = 1, linear_before_reset = 1> (frames, weights, weights)
            outputs = Tanh(states)
        }""")
    return bytes(model.SerializeToString())
