"""Small matrix operations that all back ends share."""

import torch
from torch import Tensor


def symmetric(matrix: Tensor) -> Tensor:
    """The symmetric part. Its gradient is symmetric too."""
    return (matrix + matrix.mT) / 2


def turn(x: Tensor, angle: Tensor) -> Tensor:
    """Multiply each pair of channels (2i, 2i + 1) by [[cos, −sin], [sin, cos]]."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cos * even - sin * odd, sin * even + cos * odd], -1).flatten(-2)


def turn_rows(matrix: Tensor, angle: Tensor) -> Tensor:
    """R M, for M [..., D, m] and angles [..., D/2]."""
    return turn(matrix.mT, angle.unsqueeze(-2)).mT


def turn_cov(cov: Tensor, angle: Tensor) -> Tensor:
    """R P Rᵀ, for P [..., G, D, D] and angles [..., D/2], which the G groups share."""
    angle = angle.unsqueeze(-2)
    return symmetric(turn_rows(turn_rows(cov, angle).mT, angle))
