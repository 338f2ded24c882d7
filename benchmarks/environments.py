"""A virtual environment for each peer, made once and kept outside the checkout."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime
import platformdirs

CACHE = Path(os.environ.get("GRUSERVE_BENCHMARK_CACHE") or platformdirs.user_cache_path("gruserve-benchmarks"))
PROGRAMS = Path(__file__).parent / "programs"
PACKAGES = {
    "FastAPI": ["fastapi", "uvicorn", "uvloop", "httptools"],
    "mosec": ["mosec==0.9.8", "orjson"],
    "Triton": ["nvidia-pytriton==0.7.0"],
    "Keras": ["tensorflow>=2.22", "keras>=3.16", "tf2onnx>=1.17"],
    "chart": ["matplotlib"],
}
SERVERS = ("FastAPI", "mosec", "Triton")


def python_for(name: str, on_gpu: bool = False) -> Path:
    packages = list(PACKAGES[name])
    if name in SERVERS:
        runtime = "onnxruntime-gpu[cuda,cudnn]" if on_gpu else "onnxruntime"
        packages.append(f"{runtime}=={onnxruntime.__version__}")
    folder = CACHE / f"{name.lower()}-{short_digest(sys.version, *packages)}"
    python, finished = folder / "bin" / "python", folder / "finished"
    if not finished.exists():
        print(f"Installing {', '.join(packages)} in {folder}", file=sys.stderr)
        uv = shutil.which("uv")
        subprocess.run([sys.executable, "-m", "venv", "--clear", *["--without-pip"] * bool(uv), folder], check=True)
        install = [uv, "pip", "install", "--compile-bytecode", "-p", python] if uv else [python, "-m", "pip", "install"]
        subprocess.run([*install, "--quiet", *packages], check=True, cwd=folder)
        finished.touch()
    return python


def site_packages(python: Path) -> Path:
    return next(python.parents[1].glob("lib/python3*/site-packages"))


def clean_environment() -> dict[str, str]:
    """Without the caller's own gruserve settings, and with bytecode cached as after any `pip install`."""
    left_out = ("GRUSERVE_", "PYTHONDONTWRITEBYTECODE")
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "ORT_DISABLE_TELEMETRY": "1", "KERAS_BACKEND": "tensorflow"}
    return {key: value for key, value in os.environ.items() if not key.startswith(left_out)} | quiet


def run_quietly(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def short_digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:8]
