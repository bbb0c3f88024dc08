"""What a kernel is compiled for. Tiles follow from the shapes and the device: no autotuning."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor

CHUNK = 64
SPAN = 2 * CHUNK
TABLE_ROWS = 4
# Gluon and the launcher change with each release, so only one that was tested on a GPU takes them.
TESTED_TRITON = triton.__version__.startswith("3.6.") and not triton.knobs.runtime.interpret


def blocks(count: int, size: int) -> int:
    return (count + size - 1) // size


class Gpu(NamedTuple):
    multiprocessors: int
    shared_memory: int
    hopper: bool = False

    @property
    def roomy(self) -> bool:
        """Whether it has Hopper's 227 KB of shared memory. Other tilings fit in 99 KB."""
        return self.shared_memory >= 227 * 1024

    def programs(self, spec: "Spec") -> int:
        """How many programs of a scan run at once: registers allow eight warps a multiprocessor."""
        return self.multiprocessors * 8 // spec.warps


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # the interpreter follows the H100
        return Gpu(132, 227 * 1024, True)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        properties.major == 9,
    )


class Spec(NamedTuple):
    """A kernel's compile-time constants. Batch size and length are never among them."""

    heads: int
    group: int  # heads that share one head of q and k
    key_dim: int
    value_dim: int
    float32: bool
    diagonal: bool  # a decay for each channel
    erase: bool = False
    paired: bool = False  # states are recorded only at the borders of spans, which are two chunks
    key_tile: int = 64
    value_tile: int = 64
    warps: int = 4
    stages: int = 1
    scanners: int = 1  # groups of four warps in a fused scan, each with its own tile of the values
    preparers: int = 1  # such groups that take turns to prepare its chunks
    prefetch: bool = False  # the next chunk, where shared memory has no room for a second stage
    registers: int | None = None  # a limit for each thread, to fit more programs at once

    @staticmethod
    def of(k: Tensor, heads: int, value_dim: int, log_decay: Tensor | None, erase: bool) -> "Spec":
        heads, key_heads, key_dim = int(heads), int(k.shape[2]), int(k.shape[3])
        float32, diagonal = k.dtype == torch.float32, log_decay is not None and log_decay.ndim == 4
        return Spec(heads, heads // key_heads, key_dim, int(value_dim), float32, diagonal, erase)

    @property
    def operand_dtype(self) -> torch.dtype:
        return torch.float32 if self.float32 else torch.bfloat16

    @property
    def solve_dtype(self) -> torch.dtype:
        return torch.float32 if self.float32 else torch.float16

    @property
    def span(self) -> int:
        """Tokens from one recorded state to the next."""
        return SPAN if self.paired else CHUNK

    @property
    def key_tiles(self) -> int:
        return blocks(self.key_dim, self.key_tile)

    @property
    def value_tiles(self) -> int:
        return blocks(self.value_dim, self.value_tile)

    @property
    def key_rows(self) -> int:
        """The keys' channels, padded to a whole number of tiles of any size."""
        return blocks(self.key_dim, 128) * 128

    @property
    def value_rows(self) -> int:
        return self.value_tiles * self.value_tile

    @property
    def summary_rows(self) -> int:
        """A piece's summary holds a state, and then a transition with a row for each key."""
        return self.value_rows + blocks(self.key_dim, self.value_tile) * self.value_tile


def suits_gluon(spec: Spec, k: Tensor) -> bool:
    """Whether the kernels in Gluon can serve a call with these keys."""
    whole_blocks = spec.key_dim % 16 == spec.value_dim % 16 == 0
    return TESTED_TRITON and whole_blocks and k.dtype == torch.bfloat16 and gpu_of(k.device).hopper


def _tile(dim: int, largest: int) -> int:
    """Never below 64: before CUDA 13.1, ptxas miscompiles Hopper's products of narrower tiles."""
    return max(64, min(largest, triton.next_power_of_2(dim)))


def _key_tile(spec: Spec, largest: int) -> int:
    """Three narrow tiles hold 192 channels with no padding."""
    return _tile(spec.key_dim, 64 if 128 < spec.key_dim <= 192 else largest)


@functools.cache
def with_spans(spec: Spec) -> Spec:
    """Narrow states are cheap to record, and three programs of one chunk share a multiprocessor."""
    return spec._replace(paired=max(spec.key_dim, spec.value_dim) > 64)


@functools.cache
def square(spec: Spec) -> Spec:
    """Tiles of 64 × 64, which one group of four warps multiplies."""
    return spec._replace(key_tile=64, value_tile=64)


@functools.cache
def whole_rows(spec: Spec, warps: int) -> Spec:
    """For kernels with no products, which take all of a key at once."""
    return spec._replace(key_tile=_tile(spec.key_dim, 256), warps=warps)


@functools.cache
def for_mean_prepare(spec: Spec, gpu: Gpu) -> Spec:
    if spec.diagonal or spec.float32 or not gpu.roomy:
        return square(spec)
    return spec._replace(key_tile=_tile(spec.key_dim, 128), registers=168)


@functools.cache
def for_products(spec: Spec, gpu: Gpu) -> Spec:
    """For the kernels that multiply each chunk's tokens by its recorded states."""
    if spec.float32 or not gpu.roomy:
        return square(spec)
    return square(spec)._replace(stages=3 if spec.diagonal or spec.value_dim > 128 else 2)


@functools.cache
def for_mean_scan(spec: Spec, gpu: Gpu, streams: int, training: bool) -> Spec:
    """`streams` counts the tensors in key space that each chunk loads."""
    if spec.float32 or not gpu.roomy:
        return square(spec)._replace(prefetch=True)
    # With three streams only one program fits a multiprocessor, so it had better be a wide one.
    wide = streams >= 3 and 64 < spec.key_dim <= 128 and spec.value_dim > 64
    crowded = streams >= 3 and spec.key_dim > (192 if streams == 3 else 128)
    return spec._replace(
        key_tile=_key_tile(spec, 256),
        value_tile=_tile(spec.value_dim, 128 if wide else 64),
        warps=8 if wide else 4,
        stages=1 if crowded else 2,
        prefetch=crowded or (wide and not training),
    )


@functools.cache
def for_join(scan: Spec) -> Spec:
    return square(scan)._replace(warps=4, stages=scan.stages if scan.key_dim <= 128 else 1)


@functools.cache
def for_gain_scan(spec: Spec, gpu: Gpu) -> Spec:
    lean = spec.float32 or not gpu.roomy
    tile = _key_tile(spec, 64 if lean else 128)
    return spec._replace(key_tile=tile, warps=8 if tile == 128 else 4)


@functools.cache
def for_gluon_mean_scan(spec: Spec, fused: bool) -> tuple[Spec, ...]:
    """The form for a full GPU comes first, and that for one with room to spare last."""
    spec = spec._replace(key_tile=_key_tile(spec, 256), value_tile=64, warps=4, stages=1)
    if not fused:
        return (spec,)
    if spec.key_dim > 128:
        return (spec._replace(stages=3 if spec.key_dim <= 192 else 2),)
    # There are registers for a third group of warps: another scanner, or else another preparer.
    spec = spec._replace(stages=3, registers=168)
    alone = spec._replace(preparers=2, stages=5 if spec.key_tile == 64 else 3)
    if spec.value_tiles % 2:
        return (alone,)
    return spec._replace(scanners=2), alone


@functools.cache
def for_gluon_gradients(spec: Spec) -> Spec:
    """Each pass over the values serves one tile of the keys. A warp has 16 tokens."""
    spec = spec._replace(key_tile=_key_tile(spec, 128), value_tile=64, warps=spec.span // 16)
    return spec._replace(stages=3) if spec.paired else spec._replace(stages=2, registers=168)
