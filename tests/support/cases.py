"""Calls of the ops: a description, random inputs for it, and all its results and gradients."""

from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import normalize

from memlayers import ops
from support.tolerances import assert_close

RULES = ("additive", "delta", "bayesian")
DYNAMICS = ("identity", "scalar", "diagonal", "rotation")
STATES = ("mean", "cov")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Case:
    """On a GPU each new rule, dynamics, dtype, dim, width, packing or state compiles kernels."""

    rule: str
    dynamics: str = "scalar"  # also "scalar_rotation" and "undamped_rotation"
    backend: str = "chunked"
    dtype: torch.dtype = torch.float32
    batch: int = 2
    length: int = 70
    key_heads: int = 2
    heads: int = 4
    dim: int = 64
    width: int = 48
    borders: tuple | None = None
    state: bool = True
    groups: int = 1
    carry: bool = False
    diagnostics: bool = False

    def __str__(self):
        changed = [f.name for f in fields(self)[4:] if getattr(self, f.name) != f.default]
        dtype = str(self.dtype).removeprefix("torch.")
        named = [f"{name}={getattr(self, name)}".replace(" ", "") for name in changed]
        return "-".join([self.backend, dtype, self.rule, self.dynamics, *named])

    @property
    def sequences(self):
        return self.batch if self.borders is None else len(self.borders) - 1

    def assert_close(self, got, want):
        __tracebackhide__ = True
        assert_close(got, want, self.dtype, bayesian=self.rule == "bayesian")


def on_backends(cases, *, interpreted=(), chunked=(), kernels=()):
    """Parametrise a test's `case`: each of `cases` on the chunked back end and on the kernels.

    The kernels take bfloat16. Without a GPU they run only `interpreted`, in float32 and with
    fewer heads. `chunked` and `kernels` are more cases, for just that back end.
    """
    chosen = [*cases, *chunked]
    if DEVICE == "cuda":
        on_gpu = [*(replace(case, dtype=torch.bfloat16) for case in cases), *kernels]
        chosen += [replace(case, backend="triton") for case in on_gpu]
    elif find_spec("triton"):
        chosen += [replace(case, backend="triton", key_heads=1, heads=2) for case in interpreted]
    return pytest.mark.parametrize("case", chosen, ids=str)


def with_wide_keys(cases):
    """Those with scalar decay, for the kernels that take two chunks at once or three key tiles."""
    return [
        replace(case, dim=dim, dtype=torch.bfloat16)
        for case in cases
        for dim in ((96, 144) if case.rule == "delta" else (96,))
        if case.dynamics == "scalar" and not case.diagnostics
    ]


def make_inputs(case, seed=0):
    """The call's tensors by name, with the state as "mean" and "cov"."""
    generator = torch.Generator().manual_seed(seed)
    wide = torch.float64 if case.dtype == torch.float64 else torch.float32

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=wide)

    def uniform(low, high, *shape):
        return low + (high - low) * torch.rand(shape, generator=generator, dtype=wide)

    keys = (case.batch if case.borders is None else 1, case.length, case.key_heads, case.dim)
    tokens, pairs = (*keys[:2], case.heads), case.dim // 2
    inputs = {name: normalize(normal(*keys), dim=-1).to(case.dtype) for name in "qk"}
    inputs["v"] = normal(*tokens, case.width).to(case.dtype)

    channels = {"scalar": (), "scalar_rotation": (), "diagonal": (case.dim,), "rotation": (pairs,)}
    if case.dynamics in channels:
        inputs["log_decay"] = -0.2 * uniform(0, 1, *tokens, *channels[case.dynamics]) ** 4
    if case.dynamics.endswith("rotation"):
        inputs["angle"] = normal(*tokens, pairs)

    if case.rule == "bayesian":
        inputs["process_var"] = uniform(0.01, 0.3, *tokens)
        inputs["obs_var"] = uniform(0.05, 2, *tokens, case.groups)
        if case.carry:
            inputs["log_carry"] = uniform(-0.5, 0, *tokens)
    else:
        inputs["weight" if case.rule == "additive" else "rate"] = uniform(0, 1, *tokens)

    if case.state:
        inputs["mean"] = normal(case.sequences, case.heads, case.dim, case.width)
    if case.rule == "bayesian" and case.state:
        root = normal(case.sequences, case.heads, case.groups, case.dim, case.dim)
        cov = root @ root.mT / case.dim + 0.1 * torch.eye(case.dim)
        inputs["cov"] = (cov + cov.mT) / 2
    elif case.rule == "bayesian":
        inputs["prior_var"] = uniform(0.5, 3, case.heads)
    if case.borders is not None:
        inputs["cu_seqlens"] = torch.tensor(case.borders, dtype=torch.int32)
    return {name: x.to(DEVICE) for name, x in inputs.items()}


def call(case, inputs):
    """The op's results by name."""
    arguments = {name: x for name, x in inputs.items() if name not in STATES}
    if "mean" in inputs:
        arguments["state"] = ops.State(inputs["mean"], inputs.get("cov"))
    if case.diagnostics:
        arguments["diagnostics"] = True
    y, state, *report = getattr(ops, case.rule)(**arguments, backend=case.backend)
    results = {"y": y, "mean": state.mean}
    if state.cov is not None:
        results["cov"] = state.cov
    for diagnostics in report:
        results.update(zip(ops.Diagnostics._fields, diagnostics, strict=True))
    return results


def in_parts(cuts):
    """`call`, but on one part of the tokens at a time, with the state passed on."""

    def call_in_parts(case, inputs):
        state = {name: x for name, x in inputs.items() if name in (*STATES, "prior_var")}
        tokens, parts = {name: x for name, x in inputs.items() if name not in state}, []
        for start, end in pairwise([0, *cuts, case.length]):
            parts.append(call(case, state | {name: x[:, start:end] for name, x in tokens.items()}))
            state = {name: x for name, x in parts[-1].items() if name in STATES}
        return {
            name: state[name] if name in STATES else torch.cat([part[name] for part in parts], 1)
            for name in parts[0]
        }

    return call_in_parts


def transposed(x):
    order = tuple(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def sliced(x):
    return torch.stack([torch.full_like(x, torch.nan), x], -1)[..., 1]


def expanded(x):
    return (x[:1] if x.ndim == 1 else x[:1, :1]).expand_as(x)


STRIDES = (transposed, sliced, expanded)


def evaluate(case, inputs, function=call, rearrange=lambda gradient: gradient):
    """The results, and the gradients ("d_q", ...) of a fixed random weighting of them all."""
    leaves = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    results = function(case, leaves)
    generator = torch.Generator().manual_seed(1)
    weights = [  # exact in every dtype
        rearrange((torch.randint(-32, 33, x.shape, generator=generator) / 16).to(x))
        for x in results.values()
    ]
    leaves = {name: x for name, x in leaves.items() if x.requires_grad}
    # The state of an empty sequence that was given none is a constant.
    varying = [
        pair for pair in zip(results.values(), weights, strict=True) if pair[0].requires_grad
    ]
    outputs, weights = zip(*varying, strict=True)
    gradients = torch.autograd.grad(outputs, [*leaves.values()], weights, materialize_grads=True)
    return results | {f"d_{name}": x for name, x in zip(leaves, gradients, strict=True)}


def in_float64(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def expected(case, inputs, **options):
    """`evaluate` on the float64 token loop."""
    return evaluate(replace(case, backend="reference"), in_float64(inputs), **options)


def assert_matches_reference(case, inputs):
    __tracebackhide__ = True
    got = evaluate(case, inputs)
    case.assert_close(got, expected(case, inputs))
    return got
