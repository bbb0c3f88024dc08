"""The calls, checks and least work of layers, models and decoding."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memlayers.bench import peers
from memlayers.bench.cases import OURS, PROMPT, ModelCase
from memlayers.bench.measure import Check, Work, all_finite, relative_error
from memlayers.bench.op_work import recurrence_flops
from memlayers.layers import AttentionState
from memlayers.layers.routing import Route, Router
from memlayers.model import SIZES, MemoryCache, MemoryConfig, MemoryForCausalLM
from memlayers.model.cache import CACHE_NAME
from memlayers.model.causal_lm import PREFILL_TOKENS
from memlayers.model.config import ATTENTION
from memlayers.training.plan import model_sizes

CHECKED_TOKENS = 256
LONGEST_ATTENDED = 2 * PREFILL_TOKENS
PEER_NEW_TOKENS = 16  # FLA's MoM takes a fifth of a second for each
REHEARSAL_DEPTH = 2


def model_work(
    case: ModelCase,
    implementation: str,
    backward: bool,
    device: torch.device,
    dtype: torch.dtype,
    rehearsal: bool,
) -> Work:
    """A rehearsal compiles the same kernels in a shallow model, so that many fit at once."""
    torch.manual_seed(0)
    ours = implementation == OURS
    vocab_size = 32000 if device.type == "cuda" else 8192
    settings: dict[str, Any] = SIZES[case.size] | {"vocab_size": vocab_size}
    if rehearsal or case.kind == "layer":
        settings["num_hidden_layers"] = 1 if case.kind == "layer" else REHEARSAL_DEPTH
    model: Any
    with device:
        if ours:
            config = MemoryConfig.from_preset(case.preset, **settings | case.options)
            model = MemoryForCausalLM(config)
        else:
            model = peers.fla_model(case.preset, settings)
        ids = torch.randint(vocab_size, (case.batch, case.length))
    model.to(device, dtype).train(backward)
    if case.kind == "decode":
        new_tokens = case.new_tokens if ours and not rehearsal else PEER_NEW_TOKENS
        work = _decoding(model, ids[:, :LONGEST_ATTENDED] if rehearsal else ids, new_tokens, ours)
    elif case.kind == "layer":
        work = _layer(model, case, backward, ours)
    else:
        work = _model(model, ids, backward, ours)
    if ours:
        work.least_bytes, work.least_flops = _least_work(model, case, backward)
    return work


def _layer(model: Any, case: ModelCase, backward: bool, ours: bool) -> Work:
    layer = getattr(model.model.layers[0], "mixer" if ours else "attn")
    if case.skewed:  # all scores tie, and the tie falls the same way for every token
        torch.nn.init.zeros_(layer.router.weight)
    shape = (case.batch, case.length, model.config.hidden_size)
    x, d_y = (torch.randn(shape, device=model.device, dtype=model.dtype) for _ in range(2))
    leaves = [x.requires_grad_(backward), *layer.parameters()]
    options = {"return_state": False} if ours else {}

    def call() -> list[Tensor]:
        with torch.set_grad_enabled(backward):
            y = layer(x, **options)[0]
        return [y, *torch.autograd.grad(y, leaves, d_y)] if backward else [y]

    def plain() -> Tensor:
        return layer(x[-1:, :CHECKED_TOKENS], backend=_plain_backend(model)).hidden

    return Work(call, lambda: _check(call(), plain if ours else None))


def _model(model: Any, ids: Tensor, backward: bool, ours: bool) -> Work:
    def call() -> list[Tensor]:
        with torch.set_grad_enabled(backward):
            loss = model(ids, labels=ids, use_cache=False).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))] if backward else [loss]

    routes: dict[Router, Route] = {}

    def logits(backend: str) -> Tensor:
        """Both back ends take the first one's routes, since rounding can flip a near tie."""
        model.config.backend = backend
        with torch.no_grad(), ExitStack() as hooks:
            for router in (module for module in model.modules() if isinstance(module, Router)):
                pin = router.register_forward_hook(lambda r, _, route: routes.setdefault(r, route))
                hooks.enter_context(pin)
            logits = model(ids[-1:, :CHECKED_TOKENS], use_cache=False).logits
        model.config.backend = "auto"
        return logits

    def check() -> Check:
        if not ours:
            return _check(call(), None)
        return _check([logits("auto"), *call()], lambda: logits(_plain_backend(model)))

    return Work(call, check)


def _decoding(model: Any, ids: Tensor, new_tokens: int, ours: bool) -> Work:
    """A short prompt is part of each call. A long history is read once, and then continued."""
    held = {}
    if ids.shape[1] > PROMPT:
        held[CACHE_NAME] = _read_history(model, ids[:, :-1])

    def call(new_tokens: int = new_tokens) -> Tensor:
        nonlocal ids
        text = model.generate(ids, max_new_tokens=new_tokens, do_sample=False, **held)
        ids = text if held else ids
        return text

    @torch.no_grad()
    def check() -> Check:
        """How far each chosen token's logit lies below the best, in one pass over the text."""
        text = call()
        # FLA would tune its training kernels for a pass that is any longer.
        assert ours or text.shape[1] <= 64
        logits = model(text[:, :-1], use_cache=False, logits_to_keep=new_tokens).logits.float()
        chosen = logits.gather(2, text[:, -new_tokens:, None]).squeeze(2)
        shortfall = float((logits.amax(2) - chosen).mean() / logits.std())
        return Check(shortfall, _tolerance(model.dtype), "one pass over the text")

    state_bytes = held[CACHE_NAME].nbytes if held else None
    brief = partial(call, 4) if held else None
    return Work(call, check, units=new_tokens, state_bytes=state_bytes, brief=brief)


@torch.no_grad()
def _read_history(model: Any, ids: Tensor) -> MemoryCache:
    """Attention would take minutes over a long history, so its keys and values are repeated."""
    cache, length = MemoryCache(), ids.shape[1]
    repeats = length > LONGEST_ATTENDED and set(model.config.mixers) == {ATTENTION}
    for piece in ids.split(PREFILL_TOKENS, 1)[: 1 if repeats else None]:
        model(piece, logits_to_keep=1, **{CACHE_NAME: cache})
    if not repeats:
        return cache
    column = torch.arange(length, device=ids.device) % PREFILL_TOKENS
    states: list[Any] = cache.states
    states = [
        AttentionState(k[:, :, column], v[:, :, column], real[:, column]) for k, v, real in states
    ]
    return MemoryCache(states, length)


def _check(results: list[Tensor], plain: Any) -> Check:
    """`plain` computes the start of the first result's last row, on a plainer back end."""
    error = 0.0 if all_finite(*results) else math.inf
    if plain is None or error:
        return Check(error, 0, "finite values only")
    with torch.no_grad():
        error = relative_error(results[0][-1:, :CHECKED_TOKENS], plain())
    return Check(error, _tolerance(results[0].dtype), "a plainer back end")


def _plain_backend(model: Any) -> str:
    return "chunked" if model.device.type == "cuda" else "reference"


def _tolerance(dtype: torch.dtype) -> float:
    """Wider than an op's: rounding builds up over layers, and can flip a near tie in routing."""
    return 1e-3 if dtype == torch.float32 else 5e-2


def _least_work(model: MemoryForCausalLM, case: ModelCase, backward: bool) -> tuple[float, float]:
    """Bytes and operations for each unit: the active weights, and in decoding the state."""
    config, sizes = model.config, model_sizes(model)
    weights = sizes["active_parameters"] - model.model.embed_tokens.weight.numel()
    if case.kind == "layer":
        mixer = model.model.layers[0].get_submodule("mixer")
        idle = sizes["parameters"] - sizes["active_parameters"]
        weights = sum(weight.numel() for weight in mixer.parameters()) - idle
    flops = 2 * weights
    for layer in (config.layer_config(m) for m in config.mixers if m in config.mixer_options):
        heads = layer.num_heads * (layer.top_k + layer.shared_memory)
        flops += heads * recurrence_flops(layer.rule, layer.head_dim, layer.value_dim)
    moved = weights * model.dtype.itemsize
    if case.kind == "decode":
        keys = sizes["attention_cache_per_token"] * case.length * model.dtype.itemsize
        state = 2 * torch.float32.itemsize * sizes["active_state_size"]  # read and written
        return moved + case.batch * (state + keys), case.batch * flops
    passes = 3 if backward else 1
    return passes * moved, passes * case.batch * case.length * flops
