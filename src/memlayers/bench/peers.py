"""How other libraries are called. Each is imported only in the worker that times it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memlayers.bench.cases import PROMPT, Case, OpCase

PACKAGES = {
    "fla": "fla",
    "flashqla": "flash_qla",
    "gated_kalmanet": "fla",
    "mesanet": "fla",
    "transformers": "transformers",
}
# Without this, FLA hands the gated delta rule to FlashQLA, which has a row of its own.
ENVIRONMENT = {"FLA_FLASH_QLA": "0"}
REFUSAL = "on Hopper GPUs produces incorrect results"

_FLA_OPS = {
    "delta scalar": "gated_delta_rule",
    "delta diagonal": "kda",
    "additive scalar": "simple_gla",
    "additive diagonal": "gla",
    "additive identity": "simple_gla",
}
_FLA_NAMES = {"log_decay": "g", "rate": "beta"}
_FLA_MODELS = {"mom": "Mom", "gated_deltanet": "GatedDeltaNet"}


class Op(NamedTuple):
    """Takes our op's arguments by name, and returns the reads times `scale`."""

    call: Callable[..., Tensor]
    scale: float = 1.0
    own_loop: Callable[..., Tensor] | None = None  # if it computes another function than ours


def peers_of(case: Case, gpu: bool) -> list[str]:
    """The installed peers that have something to set beside this case."""
    if isinstance(case, OpCase):
        gated_delta, dense_state = case.series == "delta scalar", case.series == "bayesian scalar"
        applies = {
            "fla": gpu and case.series in _FLA_OPS,
            "flashqla": gpu and gated_delta and case.shape[3:] == (128, 128),
            "gated_kalmanet": gpu and dense_state,
            "mesanet": gpu and dense_state,
            "transformers": not gpu and gated_delta and not case.pack,
        }
    else:
        plain = not (
            case.options or case.skewed or (case.kind == "decode" and case.length > PROMPT)
        )
        applies = {"fla": gpu and plain and case.preset in _FLA_MODELS}
    return [peer for peer in case.peers if applies[peer] and find_spec(PACKAGES[peer])]


def op(peer: str, case: OpCase) -> Op:
    scale = case.shape.dim**-0.5
    if peer == "gated_kalmanet":
        gka = import_module("fla.ops.gka")
        return Op(_kalmanet(gka.chunk_gka), own_loop=_kalmanet(gka.naive_recurrent_gka_chebyshev))
    if peer == "mesanet":
        mesa = import_module("fla.ops.mesa_net")
        return Op(_mesanet(mesa.chunk_mesa_net), own_loop=_mesanet(mesa.naive_mesa_net_exact))
    if peer == "transformers":
        module = import_module("transformers.models.qwen3_next.modeling_qwen3_next")
        function = inspect.unwrap(module.torch_chunk_gated_delta_rule)  # its wrapper prefers FLA
    elif peer == "flashqla":
        function = import_module("flash_qla").chunk_gated_delta_rule
    else:
        name = _FLA_OPS[case.series]
        function = getattr(import_module(f"fla.ops.{name}"), f"chunk_{name}")

    def call(q: Tensor, k: Tensor, v: Tensor, **rest: Tensor) -> Tensor:
        return function(q, k, v, **{_FLA_NAMES.get(name, name): x for name, x in rest.items()})[0]

    return Op(call, scale)


def op_inputs(peer: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The peers of the Bayesian rule take other controls in place of its two variances."""
    if peer not in ("gated_kalmanet", "mesanet"):
        return inputs
    kept = {name: x for name, x in inputs.items() if not name.endswith("_var")}
    return kept | ({"rate": inputs["obs_var"].log().sigmoid()} if peer == "mesanet" else {})


def _kalmanet(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda q, k, v, log_decay: function(q, k, v, g=log_decay, gk=log_decay, scale=1.0)[0]


def _mesanet(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def call(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
        ridge = torch.ones(k.shape[2:], device=k.device)
        return function(q, k, v, g=log_decay, beta=rate, lamb=ridge)[0]

    return call


def fla_model(preset: str, settings: dict[str, Any]) -> nn.Module:
    """FLA's model of the same sizes as ours."""
    models, name = import_module("fla.models"), _FLA_MODELS[preset]
    config = getattr(models, f"{name}Config")(**settings, expand_v=1, eos_token_id=None)
    return getattr(models, f"{name}ForCausalLM")(config)


@contextmanager
def refusal_lifted() -> Iterator[None]:
    """Lets FLA run a backward that it refuses on Hopper with Triton 3.4 to 3.7.0.

    Those releases can miscompile it, so this is fit for timing only.
    """
    module: Any = import_module("fla.ops.common.chunk_o")
    before, module.TRITON_ABOVE_3_7_1 = module.TRITON_ABOVE_3_7_1, True
    try:
        yield
    finally:
        module.TRITON_ABOVE_3_7_1 = before
