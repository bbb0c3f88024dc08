"""The gradient of a twist, a further turn of the state before a token, on the device.

A twist lies on the same paths as a decay by channel, and its gradient is the sum of their torques.
A token's path to itself has none, but 16-bit dq and dk would leave its rounding, which swamps the
gradient under a strong decay. So the torques are taken where those are still in float32.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.chunks import Chunk
from memlayers.ops.kernels.tiles import token_tile


@triton.jit
def pairs_of(tile: tensor) -> tuple[tensor, tensor]:
    return tl.split(tl.reshape(tile.to(tl.float32), [tile.shape[0], tile.shape[1] // 2, 2]))


@triton.jit
def angle_tile(x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr) -> tuple[tensor, tensor]:
    return token_tile(x, chunk, start // 2, SPEC.heads, 1, SPEC.key_dim // 2, SPEC.key_tile // 2)


@triton.jit
def pair_row(x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr) -> tuple[tensor, tensor]:
    """`tiles.channel_row`, at the first channel of each pair."""
    channels = start + 2 * tl.arange(0, SPEC.key_tile // 2)
    return x + chunk.entry * SPEC.key_dim + channels, channels < SPEC.key_dim


@triton.jit
def torque_of(x: tensor, dx: tensor) -> tensor:
    """The gradient of an angle that each pair of x's channels is turned by."""
    even, odd = pairs_of(x)
    deven, dodd = pairs_of(dx)
    return dodd * even - deven * odd


@triton.jit
def torque_through(both: tensor) -> tensor:
    """From Mᵀ dM, the torque on M."""
    even, odd = pairs_of(both)
    rows, first = (
        tl.arange(0, both.shape[0])[:, None],
        2 * tl.arange(0, both.shape[1] // 2)[None, :],
    )
    return tl.sum(tl.where(rows == first, odd, tl.where(rows == first + 1, -even, 0.0)), 0)


@triton.jit
def store_twist_gradient(
    out: tensor, chunk: Chunk, start: tensor, torque: tensor, at_end: tensor, SPEC: constexpr
) -> None:
    """`torque` is on each token's own tensors, and `at_end` on the state after the chunk. Turning
    the state before a token does as much as turning that one, and turning back all between."""
    at, mask = angle_tile(out, chunk, start, SPEC)
    tl.store(at, at_end[None, :] - tl.cumsum(torque, 0, reverse=True), mask)
