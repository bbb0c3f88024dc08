"""The decoder with an output head: the loss, and the hooks that `generate` needs."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from memlayers.layers import Sequences
from memlayers.layers.linear import Linear, uses_kernels, widen
from memlayers.model.cache import CACHE_NAME, MemoryCache, given_cache
from memlayers.model.config import MemoryConfig
from memlayers.model.decoder import MemoryModel, MemoryPreTrainedModel
from memlayers.model.stepper import Stepper
from memlayers.tasks import IGNORED

PREFILL_TOKENS = 16384  # over the whole batch, in each piece of a long prompt
SHORTEST_PIECE = 64


@dataclass
class CausalLMOutput(CausalLMOutputWithPast):
    """`loss` is `lm_loss` plus `config.balance_weight` times `balance_loss`."""

    lm_loss: Tensor | None = None
    balance_loss: Tensor | None = None


class MemoryForCausalLM(MemoryPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012
    accepts_loss_kwargs = True  # Trainer then passes `num_items_in_batch`

    def __init__(self, config: MemoryConfig) -> None:
        super().__init__(config)
        self.model = MemoryModel(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: MemoryCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cu_seqlens: Tensor | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        cache: MemoryCache | None = None,
        stepper: Stepper | None = None,
        output_attentions: bool | None = None,
    ) -> CausalLMOutput:
        """Predict each next token.

        Args:
            attention_mask: [B, cached + T], zero at padding.
            position_ids: [B, T]. They only mark where documents start, by restarting.
            cu_seqlens: The documents' borders in the flattened batch, on the device, perhaps
                padded with empty ones. Unlike `position_ids`, they cost no wait on the host.
            labels: [B, T], not shifted; −100 is ignored, and so is each document's first token.
            use_cache: By default, true with a cache, or in evaluation without labels or packs.
            logits_to_keep: Project only this many last tokens (0 is all), or these positions.
            num_items_in_batch: The targets in a whole accumulated batch. The losses are then this
                call's share of that batch's.
            cache: Another name for `past_key_values`.
            stepper: Takes the one token in `input_ids`. `generate` passes it, and nothing else.
            output_attentions: Must not be true. PEFT passes it to every model.
        """
        if output_attentions:
            raise ValueError("This model makes no attention weights: drop output_attentions.")
        if stepper is not None and input_ids is not None:
            stepped: dict[str, Any] = {CACHE_NAME: stepper.cache}
            stepped["logits"] = stepper(input_ids.squeeze(1))[:, None]
            return CausalLMOutput(**stepped)
        cache = given_cache(cache, past_key_values)
        if labels is not None and use_cache is None and cache is None:
            use_cache = False
        decoded = self.model(
            input_ids,
            attention_mask,
            position_ids,
            cache,
            inputs_embeds,
            use_cache,
            cu_seqlens,
            output_hidden_states,
            return_dict=True,
        )
        lists_positions = isinstance(logits_to_keep, Tensor) and logits_to_keep.ndim > 0
        kept = logits_to_keep if lists_positions else slice(-logits_to_keep, None)
        logits = self.lm_head(decoded.last_hidden_state[:, kept])
        loss, lm_loss, balance_loss = None, None, decoded.balance_loss
        if labels is not None:
            if labels.shape != logits.shape[:2]:
                raise ValueError(
                    f"labels must have shape {list(logits.shape[:2])}, got {list(labels.shape)}."
                )
            targets = _next_tokens(labels.to(logits.device), decoded.sequences).flatten()
            count = (targets != IGNORED).sum()
            if num_items_in_batch is None:
                num_items_in_batch = count.clamp(min=1)
            else:
                balance_loss = balance_loss * count / num_items_in_batch
            total = total_cross_entropy(logits.flatten(0, 1), targets, self.config.backend)
            lm_loss = total / num_items_in_batch
            loss = lm_loss + self.config.balance_weight * balance_loss
        return CausalLMOutput(
            loss=loss,
            logits=logits,
            hidden_states=decoded.hidden_states,
            lm_loss=lm_loss,
            balance_loss=balance_loss,
            **{CACHE_NAME: getattr(decoded, CACHE_NAME)},
        )

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if generation_config.cache_implementation is not None:
            raise ValueError("This model has its own cache: leave cache_implementation unset.")
        cache = given_cache(
            model_kwargs.pop("cache", None), model_kwargs.pop("past_key_values", None)
        )
        model_kwargs.pop("position_ids", None)  # unused, and they would grow with every token
        held = MemoryCache() if cache is None else cache
        if generation_config.use_cache:
            model_kwargs[CACHE_NAME] = held
            if Stepper.suits(self):
                model_kwargs["stepper"] = Stepper(self, held)
        if cache is None:
            return
        # Either would have `generate` feed the cached tokens in again.
        if cache.states and (
            generation_config.prefill_chunk_size or not generation_config.use_cache
        ):
            raise ValueError(
                "A cache cannot be continued with prefill_chunk_size or use_cache=False."
            )
        model_kwargs[CACHE_NAME] = cache
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]

    def prepare_inputs_for_generation(
        self, input_ids: Any, *args: Any, inputs_embeds: Any = None, **kwargs: Any
    ) -> Any:
        """`generate` takes `inputs_embeds` only from a model that names it here."""
        kwargs["inputs_embeds"] = inputs_embeds
        kwargs.pop("tokenizer", None)  # it is for `stop_strings`, but `generate` hands it on
        cache, new_tokens = kwargs.get(CACHE_NAME), kwargs.get("next_sequence_length")
        stepper = kwargs.pop("stepper", None)
        if isinstance(cache, MemoryCache) and cache.states:
            if new_tokens is not None and new_tokens <= 0:
                raise ValueError(
                    f"The cache has seen {cache.seen_tokens} tokens. Give generate those tokens "
                    "and at least one more."
                )
            # `generate` repeats each prompt for its beams or samples, but not a given cache.
            repeats, remainder = divmod(input_ids.shape[0], cache.batch_size)
            if repeats > 1 and not remainder:
                cache.batch_repeat_interleave(repeats)
            # A step for the first token too, since a forward holds attention's keys twice.
            decoding = new_tokens == 1 and (
                not kwargs.get("is_first_iteration") or _ends_in_real_ids(kwargs)
            )
            stepping = decoding and stepper is not None and stepper.cache is cache
            wants_more = kwargs.get("output_hidden_states") or kwargs.get("output_attentions")
            if stepping and not wants_more:
                return {"input_ids": input_ids[:, -1:], "stepper": stepper}
        inputs = super().prepare_inputs_for_generation(input_ids, *args, **kwargs)  # type: ignore[misc]
        inputs.pop("position_ids", None)  # they never restart here, and finding that out is a wait
        if _masks_nothing(inputs):  # whole rows take fewer kernels
            del inputs["attention_mask"]
        if inputs.get("logits_to_keep") == 1 and not inputs.get("output_hidden_states"):
            self._read_all_but_the_last_piece(inputs)
        return inputs

    def _read_all_but_the_last_piece(self, inputs: dict[str, Any]) -> None:
        """Move a long prompt into the cache piece by piece, so that memory stays bounded."""
        name = "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"
        cache, mask, prompt = inputs.get(CACHE_NAME), inputs.get("attention_mask"), inputs[name]
        size = max(PREFILL_TOKENS // len(prompt), SHORTEST_PIECE)
        if cache is None or not inputs.get("use_cache") or prompt.shape[1] <= size:
            return
        *pieces, inputs[name] = prompt.split(size, 1)
        for piece in pieces:
            piece_mask = None if mask is None else mask[:, : cache.seen_tokens + size]
            self.model(**{name: piece.to(self.device)}, attention_mask=piece_mask, cache=cache)


def _masks_nothing(inputs: dict[str, Any]) -> bool:
    """A mask of the wrong shape is left for the decoder to refuse."""
    mask, cache, ids = (inputs.get(name) for name in ("attention_mask", CACHE_NAME, "input_ids"))
    if mask is None or ids is None:
        return False
    seen = cache.seen_tokens if isinstance(cache, MemoryCache) else 0
    return mask.shape == (len(ids), seen + ids.shape[1]) and bool(mask.all())


def _ends_in_real_ids(prompt: dict[str, Any]) -> bool:
    mask = prompt.get("attention_mask")
    return prompt.get("inputs_embeds") is None and (mask is None or bool(mask[:, -1].all()))


def total_cross_entropy(logits: Tensor, targets: Tensor, backend: str) -> Tensor:
    if uses_kernels(backend, logits):
        from memlayers.ops.kernels.loss import TotalCrossEntropy

        return TotalCrossEntropy.apply(logits.contiguous(), targets.contiguous(), IGNORED)
    return F.cross_entropy(widen(logits), targets, reduction="sum")


def _next_tokens(labels: Tensor, sequences: Sequences) -> Tensor:
    """Each token's target: the next label, if that belongs to the same sequence."""
    continues = sequences.real[:, 1:] & (sequences.ids[:, 1:] == sequences.ids[:, :-1])
    targets = torch.full_like(labels, IGNORED, dtype=torch.long)
    targets[:, :-1] = labels[:, 1:].long().masked_fill(~continues, IGNORED)
    return targets
