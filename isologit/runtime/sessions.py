"""ONNX Runtime sessions that run where they were asked to, or not at all."""

import ctypes
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnxruntime as ort

from isologit.errors import InputError, first_line

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def open_session(
    graph: Path | bytes, device: str = "cpu", *, cuda_graph: bool = False, settings: Mapping[str, str] | None = None
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # its errors reach us as exceptions
    # Its default counts physical cores of the whole machine, which suits neither a container nor two vCPUs.
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or min(core_count(), 16))
    for key, value in (settings or {}).items():
        options.add_session_config_entry(f"session.{key}", value)
    providers: list[str | tuple[str, dict[str, str]]] = [CPU]
    if device == "cuda":
        require_cuda()
        providers.insert(0, (CUDA, {"use_tf32": "0", "enable_cuda_graph": str(int(cuda_graph))}))
    with runtime_errors("load"):
        session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=False)
    if device == "cuda" and CUDA not in session.get_providers():  # it falls back to the CPU without raising
        raise _no_cuda("ONNX Runtime could not start its CUDA provider; check CUDA 13 and cuDNN 9")
    return session


def require_cuda() -> None:
    if CUDA not in ort.get_available_providers():
        raise _no_cuda("this onnxruntime is built without it; install onnxruntime-gpu in its place")
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        raise _no_cuda("there is no NVIDIA driver (libcuda) on this machine; install one") from None
    import torch  # noqa: F401  # a CUDA build of torch loads the cuBLAS and cuDNN that the provider needs


def _no_cuda(cause: str) -> InputError:
    return InputError(f"CUDA was asked for, but {cause}, or use --device cpu.")


@contextmanager
def runtime_errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (type(error).__module__.startswith("onnxruntime") or type(error) in (RuntimeError, ValueError)):
            raise
        raise InputError(
            f"ONNX Runtime cannot {action} the graph: {first_line(error)}. "
            "Check that it is a decoder with the usual inputs, exported for this device."
        ) from None
