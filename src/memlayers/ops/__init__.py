"""The three write rules as functions of tensors. See docs/ops.md."""

from memlayers.ops.dispatch import BACKENDS, resolve_backend
from memlayers.ops.rules import additive, bayesian, delta
from memlayers.ops.slots import step
from memlayers.ops.types import Diagnostics, State

__all__ = [
    "BACKENDS",
    "Diagnostics",
    "State",
    "additive",
    "bayesian",
    "delta",
    "resolve_backend",
    "step",
]
