"""What a kernel is compiled for. Tiles follow from the shapes and the device, with no autotuning."""

import functools
from dataclasses import dataclass, replace

import torch
import triton

CHUNK = 64


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_memory: int

    @property
    def roomy(self) -> bool:
        """Whether it has Hopper's 227 KB of shared memory. Other tilings fit in 99 KB."""
        return self.shared_memory >= 227 * 1024


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # the interpreter follows the H100
        return Gpu(132, 227 * 1024)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_block_optin)


@dataclass(frozen=True)
class Spec:
    """A kernel's compile-time constants. Batch size and length are never among them."""

    heads: int
    group: int  # heads that share one head of q and k
    key_dim: int
    value_dim: int
    float32: bool
    diagonal: bool  # a decay for each channel
    erase: bool = False
    key_tile: int = 64
    value_tile: int = 64
    warps: int = 4
    stages: int = 1

    @property
    def operand_dtype(self) -> torch.dtype:
        return torch.float32 if self.float32 else torch.bfloat16

    @property
    def solve_dtype(self) -> torch.dtype:
        return torch.float32 if self.float32 else torch.float16

    @property
    def key_tiles(self) -> int:
        return -(-self.key_dim // self.key_tile)

    @property
    def value_tiles(self) -> int:
        return -(-self.value_dim // self.value_tile)

    @property
    def value_rows(self) -> int:
        return self.value_tiles * self.value_tile

    @property
    def summary_rows(self) -> int:
        """A piece's summary holds a state, and then a transition with a row for each key."""
        return self.value_rows + -(-self.key_dim // self.value_tile) * self.value_tile


def _tile(dim: int, largest: int) -> int:
    return max(16, min(largest, triton.next_power_of_2(dim)))


@functools.cache
def for_chunks(spec: Spec, gpu: Gpu) -> Spec:
    """For the kernels that take one chunk a program."""
    return replace(
        spec,
        key_tile=_tile(spec.key_dim, 64),
        value_tile=_tile(spec.value_dim, 64),
        stages=1 if spec.float32 or spec.diagonal else 2,
    )


@functools.cache
def for_mean_scan(spec: Spec, gpu: Gpu) -> Spec:
    lean = spec.float32 or not gpu.roomy
    wide = spec.key_dim > 128
    return replace(
        spec,
        key_tile=_tile(spec.key_dim, 64 if lean or wide else 128),
        value_tile=_tile(spec.value_dim, 64),
        stages=1 if lean else 2,
    )


@functools.cache
def for_gain_scan(spec: Spec, gpu: Gpu) -> Spec:
    lean = spec.float32 or spec.diagonal or not gpu.roomy
    tile = _tile(spec.key_dim, 64 if lean or 128 < spec.key_dim <= 192 else 128)
    return replace(spec, key_tile=tile, warps=8 if tile == 128 else 4)
