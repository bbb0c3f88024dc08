"""How transformers names the options and tensors of Llama-style models."""

from typing import Any

from torch import Tensor
from transformers import AutoConfig

from memlayers.model.causal_lm import MemoryForCausalLM
from memlayers.model.config import MemoryConfig

MODEL_TYPES = ("llama", "mistral")
_SAME_NAMES = [
    *("hidden_size", "num_hidden_layers", "intermediate_size", "vocab_size"),
    *("tie_word_embeddings", "pad_token_id", "bos_token_id", "eos_token_id"),
]


def read_config(stored: dict[str, Any]) -> MemoryConfig:
    """A `transformer`. Memory layers that join it get the attention's heads."""
    theirs = AutoConfig.for_model(**stored)  # fills in defaults, and knows former names
    given = theirs.to_dict() | theirs.rope_parameters
    head_dim = theirs.hidden_size // theirs.num_attention_heads
    supported = {"hidden_act": "silu", "rope_type": "default", "head_dim": head_dim}
    off = ("attention_bias", "mlp_bias", "sliding_window", "quantization_config")
    for name, value in (supported | dict.fromkeys(off)).items():
        if (given.get(name) or value) != value:
            raise ValueError(f"the option {name} = {given[name]!r} is not supported")
    return MemoryConfig.from_preset(
        "transformer",
        **{name: given[name] for name in _SAME_NAMES},
        num_heads=theirs.num_attention_heads,
        head_dim=head_dim,
        attention_head_dim=head_dim,
        norm_eps=theirs.rms_norm_eps,
        rotary_base=float(given["rope_theta"]),
    )


def ungroup(tensors: dict[str, Tensor], config: MemoryConfig) -> dict[str, Tensor]:
    """Gives each head a copy of its group's keys and values, and drops stored frequencies."""
    kept = {name: x for name, x in tensors.items() if not name.endswith("inv_freq")}
    for name, x in kept.items():
        if name.endswith(("k_proj.weight", "v_proj.weight")) and len(x) % config.head_dim == 0:
            groups = x.unflatten(0, (-1, config.head_dim))
            kept[name] = groups.repeat_interleave(config.num_heads // len(groups), 0).flatten(0, 1)
    return kept


def tensor_views(model: MemoryForCausalLM) -> list[tuple[str, Tensor]]:
    """Each of Llama's tensors, as a view of our weights to fill."""
    decoder: Any = model.model
    views = {"model.embed_tokens": decoder.embed_tokens.weight, "model.norm": decoder.norm.weight}
    if not model.config.tie_word_embeddings:
        views["lm_head"] = model.lm_head.weight
    for index, block in enumerate(decoder.layers):
        q, k, v = block.mixer.in_proj.weight.detach().chunk(3)
        gate, up = block.mlp.in_proj.weight.detach().chunk(2)
        own = {
            "input_layernorm": block.mixer_norm.weight,
            "post_attention_layernorm": block.mlp_norm.weight,
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": block.mixer.out_proj.weight,
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": block.mlp.out_proj.weight,
        }
        views |= {f"model.layers.{index}.{name}": x for name, x in own.items()}
    return [(f"{name}.weight", x.detach()) for name, x in views.items()]
