"""Choosing the device and the precision, and setting the machine up."""

import ctypes
import os
import platform

import torch

from selfcast.errors import SelfcastError

_CPU_WORKING_MEMORY = 3 << 30
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from malloc.h


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SelfcastError(f"compute.device is {name}, but PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return device


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if has_native_bf16(device) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def set_up(device: torch.device) -> None:
    if device.type == "cuda":
        if device.index is not None:
            torch.cuda.set_device(device)  # graphs are captured on the current device
        return
    # oneDNN keeps a compiled kernel for each shape it meets: by default, hundreds of megabytes of them.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory for reuse: faulting it in again takes a third of a step.
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_MXFAST, 0)):
            ctypes.CDLL(None).mallopt(option, value)
        ctypes.CDLL(None).malloc_trim(0)  # but not what loading left


def working_memory(device: torch.device) -> int:
    """Bytes for the sampler's cache or the learner's activations, which never exist together.

    On CPU it is fixed, so that a resumed run splits its work in the same way and rounds alike.
    """
    if device.type == "cpu":
        return _CPU_WORKING_MEMORY
    torch.cuda.empty_cache()  # the cache is one block, which the other phase's leftover pieces cannot supply
    return int(0.7 * torch.cuda.mem_get_info(device)[0])


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
