"""The Bayesian Layer paper's tasks in which the data, and no projection, gives each address.

A token is a value to write under its address, or `QUERY`, which asks what that address holds.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from memlayers.tasks.recall import shuffled

ADDRESS_DIM, RAW_KEY_DIM = 16, 64
QUERY, VOCAB_SIZE = 0, 64
TARGETS, TARGET_WRITES = 8, 4
BASES = 1024


def flooded_targets(
    rows: int, floods: int, overlaps: tuple[float, float], device: torch.device
) -> dict[str, Tensor]:
    """Targets are written, then each one's rival `floods` times, and then the targets are asked.

    A target and its rival have a plane to themselves, and an overlap drawn from `overlaps`.
    """
    basis = _bases(device)[torch.randint(BASES, (rows,), device=device)]
    targets, normals = basis.chunk(2, 1)
    overlap = torch.empty(rows, TARGETS, 1, device=device).uniform_(*overlaps)
    keys = torch.cat([targets, overlap * targets + (1 - overlap**2).sqrt() * normals], 1)
    values = 1 + shuffled(rows, VOCAB_SIZE - 1, device)[:, : 2 * TARGETS]
    first, flood = (shuffled(rows, n * TARGETS, device) % TARGETS for n in (TARGET_WRITES, floods))
    batch = _write_then_ask(keys, values, torch.cat([first, TARGETS + flood], 1), TARGETS)
    return batch | {"rivals": values[:, TARGETS:]}


def random_keys(rows: int, pairs: int, device: torch.device) -> dict[str, Tensor]:
    """Keys pass through a frozen projection to fewer dimensions. Each is written once."""
    raw = torch.randn(rows, pairs, RAW_KEY_DIM, device=device)
    keys = F.normalize(raw @ _projection(device), dim=2)
    values = torch.randint(1, VOCAB_SIZE, (rows, pairs), device=device)
    return _write_then_ask(keys, values, shuffled(rows, pairs, device), pairs)


def _write_then_ask(keys: Tensor, values: Tensor, written: Tensor, asked: int) -> dict[str, Tensor]:
    """Writes the pairs that `written` lists, and then asks for the first `asked` pairs."""
    rows, writes = written.shape
    positions = torch.arange(writes, writes + asked, device=keys.device)
    return {
        "input_ids": F.pad(values.gather(1, written), (0, asked), value=QUERY),
        "addresses": torch.cat([keys.take_along_dim(written[..., None], 1), keys[:, :asked]], 1),
        "positions": positions.repeat(rows, 1),
        "answers": values[:, :asked],
    }


@functools.cache
def _bases(device: torch.device) -> Tensor:
    """Random orthonormal bases, so that no coordinate tells a target from its rival."""
    return torch.linalg.qr(_fixed_noise(BASES, ADDRESS_DIM, ADDRESS_DIM)).Q.contiguous().to(device)


@functools.cache
def _projection(device: torch.device) -> Tensor:
    return (_fixed_noise(RAW_KEY_DIM, ADDRESS_DIM) / math.sqrt(RAW_KEY_DIM)).to(device)


def _fixed_noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
