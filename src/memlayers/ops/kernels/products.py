"""Multiplying and masking tiles, at the precision that each product needs."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# Six bfloat16 products match float32. The interpreter knows no such mode, and is exact anyway.
FLOAT32_PRODUCT = constexpr("ieee" if triton.knobs.runtime.interpret else "bf16x6")


@triton.jit
def lower(x: tensor, DIAGONAL: constexpr = 0) -> tensor:
    """Zero all above a diagonal, like `torch.tril`."""
    index = tl.arange(0, x.shape[0])
    return tl.where(index[:, None] + DIAGONAL >= index[None, :], x, 0.0)


@triton.jit
def with_diagonal(x: tensor, diagonal: tensor) -> tensor:
    index = tl.arange(0, x.shape[0])
    return tl.where(index[:, None] == index[None, :], diagonal, x)


@triton.jit
def diagonal_of(x: tensor) -> tensor:
    return tl.sum(with_diagonal(tl.zeros_like(x), x), 1)


@triton.jit
def operand(x: tensor, SPEC: constexpr) -> tensor:
    """Round as `dot` does. float16 inputs take bfloat16 too: a state can outgrow their range."""
    return x.to(tl.float32 if SPEC.float32 else tl.bfloat16)


@triton.jit
def two_parts(x: tensor) -> tuple[tensor, tensor]:
    """Two bfloat16 tiles whose sum holds 16 bits of x."""
    # Rounded by hand: a conversion whose result is read back takes a unit that is 8 times slower.
    x = x.to(tl.float32)
    high = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def dot(
    a: tensor,
    b: tensor,
    total: tensor,
    SPEC: constexpr,
    SPLIT: constexpr = False,
    TURN: constexpr = False,
) -> tensor:
    """total + a b, where `total` may be None.

    SPLIT takes each operand that bfloat16 cannot hold as two parts. TURN transposes `a` after it
    has been rounded, when the tensor cores can do that for nothing.
    """
    if SPEC.float32:
        a = tl.trans(a) if TURN else a
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=FLOAT32_PRODUCT)
    else:
        SPLIT_A: constexpr = SPLIT and a.dtype != tl.bfloat16
        SPLIT_B: constexpr = SPLIT and b.dtype != tl.bfloat16
        if SPLIT_B:
            b, b_low = two_parts(b)
        b = b.to(tl.bfloat16)
        if SPLIT_A:
            a, a_low = two_parts(a)
            total = tl.dot(tl.trans(a_low) if TURN else a_low, b, total)
        a = tl.trans(a.to(tl.bfloat16)) if TURN else a.to(tl.bfloat16)
        if SPLIT_B:
            total = tl.dot(a, b_low, total)
        return tl.dot(a, b, total)


@triton.jit
def add_products(total: tensor, a: tensor, b: tensor, SPEC: constexpr) -> tensor:
    """Add the column sums of a ∘ b to the diagonal of `total`.

    Multiplying the elements would be simpler, and wrong on Hopper: if a pipelined loop feeds a load
    both to `dot` and to other work, Triton 3.6 gives it one buffer too few and overwrites it in
    use.
    """
    return dot(a, b, total, SPEC, TURN=True)
