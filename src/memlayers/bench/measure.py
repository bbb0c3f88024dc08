"""The clocks: wall time, GPU time, peak memory, and what the hardware can do at best."""

import math
import os
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

MIB = 2**20
ROUND_SECONDS = 0.02  # short calls are queued for this long, as they are in a model
FEWEST_QUEUED = 25  # a GPU idles as a round starts, and the host as it ends
Call = Callable[[], Any]


class Check(NamedTuple):
    error: float
    tolerance: float
    against: str


@dataclass
class Work:
    """One implementation of one case, ready to be called again and again."""

    call: Call
    check: Callable[[], Check]
    least_bytes: float = 0  # that one call must move, however it is written
    least_flops: float = 0
    units: int = 1  # times are given per unit: in decoding, a token
    state_bytes: int | None = None
    brief: Call | None = None  # warms up a call that is too long to repeat


def relative_error(got: Tensor, want: Tensor) -> float:
    """‖got − want‖ / (‖want‖ + 0.01 √n)."""
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return float((got - want).norm() / (want.norm() + 0.01 * want.numel() ** 0.5))


def all_finite(*tensors: Tensor) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def seconds(call: Call, device: torch.device, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - started) / repeats


def wall_seconds(call: Call, device: torch.device) -> float:
    """The median of several rounds."""
    call()
    once = seconds(call, device)
    repeats, rounds = math.ceil(ROUND_SECONDS / once), 5 if once < 0.5 else 2
    if device.type == "cuda" and once < ROUND_SECONDS:
        repeats = max(repeats, FEWEST_QUEUED)
    return statistics.median(seconds(call, device, repeats) for _ in range(rounds))


def gpu_seconds(call: Call, device: torch.device) -> float:
    """The sum of the times of all kernels and copies."""
    call()
    repeats = 5 if seconds(call, device) < 0.05 else 1
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        seconds(call, device, repeats)
    kernels = [e for e in _events(profiler) if e.device_type() == torch.autograd.DeviceType.CUDA]
    if not kernels:
        raise RuntimeError("the profiler saw no kernels")
    return sum(kernel.duration_ns() for kernel in kernels) / repeats / 1e9


def extra_bytes(call: Call, device: torch.device) -> int:
    """The peak above what was held before the call. Outputs and gradients count."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = _events(profiler)
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate((change for _, change in changes), initial=0))


def _events(profiler: Any) -> list[Any]:
    """The raw ones. Turning them into Python's takes longer than the work itself."""
    return profiler.profiler.kineto_results.events()


def time_and_bytes(work: Work, device: torch.device) -> tuple[float, int]:
    """`wall_seconds` and `extra_bytes`. On a GPU, one long call gives both."""
    if work.brief is None or device.type != "cuda":
        return wall_seconds(work.call, device), extra_bytes(work.call, device)
    work.brief()
    times: list[float] = []
    extra = extra_bytes(lambda: times.append(seconds(work.call, device)), device)
    return times[0], extra


def describe_machine(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The hardware, with the speeds of its large copies and matrix products."""
    gpu = device.type == "cuda"
    side = 8192 if gpu else 1024
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    source, target = torch.ones(2, (1024 if gpu else 256) * MIB // 4, device=device)
    copy = wall_seconds(lambda: target.copy_(source), device)
    product = wall_seconds(lambda: matrix @ matrix, device)
    return {
        "device": torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "dtype": str(dtype).removeprefix("torch."),
        "bytes_per_second": 2 * source.nbytes / copy,
        "flops": 2 * side**3 / product,
    }
