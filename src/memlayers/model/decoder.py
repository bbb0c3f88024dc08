"""The one decoder: embeddings, then blocks of a mixer and an MLP, then a norm."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from memlayers.layers import Attention, MemoryLayer, Sequences
from memlayers.layers.linear import FEW_ROWS, INIT_STD, Linear, uses_kernels
from memlayers.layers.norm import Norm
from memlayers.layers.state import LayerOutput, State
from memlayers.model.cache import CACHE_NAME, MemoryCache, given_cache
from memlayers.model.config import ATTENTION, MemoryConfig


@dataclass
class DecoderOutput(BaseModelOutputWithPast):
    balance_loss: Tensor | None = None  # unweighted, averaged over the routed layers
    sequences: Sequences | None = None


class MLP(nn.Module):
    """SwiGLU."""

    def __init__(self, config: MemoryConfig) -> None:
        super().__init__()
        self.in_proj = Linear(config.hidden_size, 2 * config.intermediate_size)  # gate, then up
        self.out_proj = Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor, fused: bool = False) -> Tensor:
        return self.out_proj(_swiglu(self.in_proj(x), fused))

    def step(self, x: Tensor, norm: Norm, fused: bool) -> Tensor:
        """x plus the output for its norm. x may be overwritten."""
        if fused and len(x) <= FEW_ROWS:
            from memlayers.ops.kernels import decoding

            hidden = decoding.project(x, self.in_proj.weight, norm=norm, gated=True)
        else:
            hidden = _swiglu(self.in_proj(norm(x, fused)), fused)
        return self.out_proj.step(hidden, fused, residual=x)


def _swiglu(x: Tensor, fused: bool) -> Tensor:
    if fused:
        from memlayers.ops.kernels.swiglu import SwiGLU

        return SwiGLU.apply(x.contiguous())
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def mix(
    mixer: nn.Module,
    x: Tensor,
    state: State | None,
    sequences: Sequences,
    return_state: bool,
    backend: str,
) -> LayerOutput:
    """Call either kind of mixer. Attention has no back ends."""
    options = {"backend": backend} if isinstance(mixer, MemoryLayer) else {}
    return mixer(x, state, sequences=sequences, return_state=return_state, **options)


class Block(GradientCheckpointingLayer):
    """A pure function of its inputs, so running it again for a checkpoint changes nothing."""

    def __init__(self, config: MemoryConfig, mixer: str) -> None:
        super().__init__()
        self.mixer_norm = Norm(config.hidden_size, config.norm_eps)
        self.mixer: MemoryLayer | Attention
        if mixer == ATTENTION:
            assert config.attention_head_dim is not None
            self.mixer = Attention(
                config.hidden_size, config.attention_head_dim, config.rotary_base
            )
        else:
            self.mixer = MemoryLayer(config.layer_config(mixer))
        self.mlp_norm = Norm(config.hidden_size, config.norm_eps)
        self.mlp = MLP(config)

    def forward(
        self,
        x: Tensor,
        state: State | None,
        sequences: Sequences,
        return_state: bool,
        backend: str,
        stand_in: nn.Module | None = None,
    ) -> tuple[Tensor, Tensor, State | None, Tensor, Tensor]:
        """The output; then the mixer's balance loss, state, input and output.

        The tuple is flat, as reentrant checkpointing needs. `stand_in` replaces the mixer.
        """
        mixer = self.mixer if stand_in is None else stand_in
        fused = uses_kernels(backend, x)
        normed = self.mixer_norm(x, fused)
        mixed = mix(mixer, normed, state, sequences, return_state, backend)
        x = x + mixed.hidden
        x = x + self.mlp(self.mlp_norm(x, fused), fused)
        return x, mixed.balance_loss, mixed.state, normed, mixed.hidden

    def step(self, x: Tensor, state: Any, column: Tensor, backend: str, fused: bool) -> Tensor:
        """One token a sequence, for a `Stepper`. Both x and the state may be overwritten."""
        normed = self.mixer_norm(x, fused)
        if isinstance(self.mixer, MemoryLayer):
            x = self.mixer.step(normed, state, x, backend, fused)
        else:
            x = self.mixer.step(normed, state, x, column, fused)
        return self.mlp.step(x, self.mlp_norm, fused)


class MemoryPreTrainedModel(PreTrainedModel):
    config: MemoryConfig
    config_class = MemoryConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True  # so that scripts which ask for it by name can load this model
    _no_split_modules = ["Block"]  # noqa: RUF012
    _is_stateful = True  # so `generate` refuses assisted decoding, which has to roll back

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Start each module as it starts itself, but keep whatever a checkpoint supplied."""
        own = list(module.parameters(recurse=False))
        loaded = [weight for weight in own if getattr(weight, "_is_hf_initialized", False)]
        if len(loaded) == len(own):
            return
        kept = [weight.clone() for weight in loaded]
        if isinstance(module, nn.Embedding | nn.Linear):
            nn.init.normal_(module.weight, std=INIT_STD)
        else:
            module.reset_parameters()  # type: ignore[operator]
        for weight, values in zip(loaded, kept, strict=True):
            weight.copy_(values)


class MemoryModel(MemoryPreTrainedModel):
    """The decoder without its output head. `MemoryForCausalLM` describes the arguments."""

    def __init__(self, config: MemoryConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, mixer) for mixer in config.mixers)
        self.norm = Norm(config.hidden_size, config.norm_eps)
        self.routed_layers = sum(
            mixer != ATTENTION and config.layer_config(mixer).routed for mixer in config.mixers
        )
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: MemoryCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cu_seqlens: Tensor | None = None,
        output_hidden_states: bool | None = None,
        cache: MemoryCache | None = None,
    ) -> DecoderOutput:
        x, cache = self._embed(input_ids, inputs_embeds), given_cache(cache, past_key_values)
        states = self.states_of(cache)
        seen = 0 if cache is None else cache.seen_tokens
        if attention_mask is not None:
            if attention_mask.shape != (x.shape[0], seen + x.shape[1]):
                raise ValueError(
                    f"attention_mask must cover the {seen} cached and {x.shape[1]} new tokens of "
                    f"{x.shape[0]} rows, got shape {list(attention_mask.shape)}."
                )
            attention_mask = attention_mask[:, seen:]
        sequences = Sequences.of(x, attention_mask, cu_seqlens, position_ids)
        if use_cache is None:
            by_default = self.config.use_cache and not self.training and not sequences.packed
            use_cache = cache is not None or by_default
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states

        hidden_states, balance_losses = [], []
        for index, block in enumerate(self.layers):
            if output_hidden_states:
                hidden_states.append(x)
            x, loss, states[index] = block(
                x, states[index], sequences, use_cache, self.config.backend
            )[:3]
            balance_losses.append(loss)
        x = self.norm(x, uses_kernels(self.config.backend, x))
        # Under a `device_map`, each block leaves its loss on its own device.
        balance_loss = torch.stack([loss.to(x.device) for loss in balance_losses]).sum()

        if use_cache:  # only now, so that an error in any layer leaves the cache as it was
            cache = MemoryCache() if cache is None else cache
            cache.states, cache.seen_tokens = states, seen + x.shape[1]
        held: dict[str, Any] = {CACHE_NAME: cache if use_cache else None}
        return DecoderOutput(
            last_hidden_state=x,
            hidden_states=(*hidden_states, x) if output_hidden_states else None,
            balance_loss=balance_loss / max(self.routed_layers, 1),
            sequences=sequences,
            **held,
        )

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Any:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        if input_ids is None:
            return inputs_embeds
        if input_ids.ndim != 2:
            raise ValueError(f"input_ids must be [batch, time], got {list(input_ids.shape)}.")
        return self.embed_tokens(input_ids)

    def states_of(self, cache: MemoryCache | None) -> list[Any]:
        if cache is None or not cache.states:
            return [None] * len(self.layers)
        if len(cache.states) != len(self.layers):
            raise ValueError(
                f"The cache has {len(cache.states)} layers and this model {len(self.layers)}: "
                "it comes from another model."
            )
        return list(cache.states)
