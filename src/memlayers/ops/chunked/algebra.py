"""Small pieces of linear algebra on chunks."""

import torch
from torch import Tensor


def dot(a: Tensor, b: Tensor) -> Tensor:
    """aₜᵀ bₜ, [R, C, 1]."""
    return (a * b).sum(2, keepdim=True)


def diagonal(x: Tensor) -> Tensor:
    """A view of each matrix's diagonal, as a column."""
    return x.diagonal(dim1=1, dim2=2).unsqueeze(2)


def invert_unit_lower(x: Tensor) -> Tensor:
    """(I + the strictly lower part of x)⁻¹."""
    eye = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    # Solving from the right suits LAPACK's column order, and is twice as fast.
    return torch.linalg.solve_triangular(x, eye, upper=False, left=False, unitriangular=True)
