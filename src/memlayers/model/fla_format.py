"""How FLA and linear-moe-hub name the options and tensors of Gated DeltaNet and MoM models."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from memlayers.layers import LayerConfig
from memlayers.model.causal_lm import MemoryForCausalLM
from memlayers.model.config import ATTENTION, MemoryConfig

# What a config.json means where it is silent.
_DEFAULTS: dict[str, Any] = {
    "hidden_size": 2048,
    "num_hidden_layers": 21,
    "num_heads": 6,
    "num_v_heads": None,
    "head_dim": 256,
    "expand_v": 2,
    "hidden_ratio": 4,
    "intermediate_size": None,
    "use_short_conv": True,
    "conv_size": 4,
    "norm_eps": 1e-6,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXTURE = {"num_memories": 4, "topk": 2, "shared_mem": True, "single_kv_proj": False}
MODEL_TYPES = {
    "gated_deltanet": _DEFAULTS,
    "mom": _DEFAULTS | _MIXTURE | {"num_hidden_layers": 24, "num_heads": 4, "expand_v": 1},
    "mom_gated_deltanet": _DEFAULTS | _MIXTURE | {"num_memories": 8, "shared_mem": False},
}
_FORMER_NAMES = {"num_experts": "num_memories", "single_expert": "single_kv_proj"}
_SAME_NAMES = [
    *("hidden_size", "num_hidden_layers", "head_dim", "norm_eps", "vocab_size"),
    *("tie_word_embeddings", "pad_token_id", "bos_token_id", "eos_token_id"),
]
# Options that we support at these values only. Any other option must be off, or harmless.
_FIXED: dict[str, list[Any]] = {
    "use_gate": [True],
    "use_output_gate": [True],
    "hidden_act": ["swish", "silu"],
    "output_gate_activation": ["swish", "silu"],
    "mom_backend": ["gated_deltanet"],
    "capacity": [1],
}
_HARMLESS = (  # prefixes of options that do not change the logits
    *("_", "fuse_", "attn_mode", "auto_map", "aux_loss_scale", "initializer_range"),
    *("max_position_embeddings", "torch_dtype", "use_cache", "use_l2warp", "use_layer_wise"),
)
_PROJECTIONS = {"q": "q", "k": "k", "v": "v", "gate": "g", "decay": "a", "write": "b"}


def read_config(stored: dict[str, Any]) -> MemoryConfig:
    kind = stored["model_type"]
    given = MODEL_TYPES[kind] | {_FORMER_NAMES.get(name, name): x for name, x in stored.items()}
    known = {*MODEL_TYPES[kind], *PreTrainedConfig().to_dict()}
    for name, value in given.items():
        if name not in known and not name.startswith(_HARMLESS):
            supported = _FIXED.get(name, [None, False])
            if value not in supported:
                raise ValueError(f"the option {name} = {value!r} is not supported")

    width = int(given["hidden_size"] * (given["hidden_ratio"] or 4) * 2 / 3)
    options: dict[str, Any] = {name: given[name] for name in _SAME_NAMES} | {
        "intermediate_size": given["intermediate_size"] or -(-width // 256) * 256,
        "num_heads": given["num_v_heads"] or given["num_heads"],
        "num_key_heads": given["num_v_heads"] and given["num_heads"],
        "expand_v": float(given["expand_v"]),
        "conv_size": given["conv_size"] if given["use_short_conv"] else 0,
    }
    if kind == "gated_deltanet":
        return MemoryConfig.from_preset("gated_deltanet", **options)
    return MemoryConfig.from_preset(
        "mom",
        num_memories=given["num_memories"],
        top_k=given["topk"],
        shared_memory=given["shared_mem"],
        **options,
    )


def write_config(config: MemoryConfig) -> dict[str, Any]:
    layers = {config.layer_config(mixer) for mixer in config.mixers if mixer != ATTENTION}
    layer = layers.pop() if len(layers) == 1 and ATTENTION not in config.mixers else None
    if layer is None or (layer.rule, layer.dynamics) != ("delta", "scalar") or layer.routed:
        raise ValueError(
            "only a model whose layers are all the same Gated DeltaNet can be written for FLA; "
            f"this one has {', '.join(dict.fromkeys(config.mixers))}"
        )
    return {name: getattr(config, name) for name in _SAME_NAMES} | {
        "model_type": "gated_deltanet",
        "architectures": ["GatedDeltaNetForCausalLM"],
        "intermediate_size": config.intermediate_size,
        "num_heads": layer.key_heads,
        "num_v_heads": layer.num_heads,
        "expand_v": layer.expand_v,
        "use_short_conv": bool(layer.conv_size),
        "conv_size": layer.conv_size or _DEFAULTS["conv_size"],
    }


def modernise(tensors: dict[str, Tensor], config: MemoryConfig) -> dict[str, Tensor]:
    """Older files have an unused `D`, and hold the MLP's gate and up projections as one."""
    for layer in (f"model.layers.{index}" for index in range(config.num_hidden_layers)):
        tensors.pop(f"{layer}.attn.D", None)
        gate, up = f"{layer}.mlp.gate_proj.weight", f"{layer}.mlp.up_proj.weight"
        fused = (2 * config.intermediate_size, config.hidden_size)
        if up not in tensors and gate in tensors and tensors[gate].shape == fused:
            tensors[gate], tensors[up] = tensors[gate].chunk(2)
    return tensors


def tensor_views(
    model: MemoryForCausalLM, one_projection: bool = False
) -> list[tuple[str, Tensor]]:
    """Each of FLA's tensors, as a view of our weights to read or to fill.

    With `one_projection`, FLA's `single_kv_proj`, all memories take the shared one's weights.
    """
    decoder: Any = model.model
    views = [
        ("model.embeddings.weight", decoder.embed_tokens.weight),
        ("model.norm.weight", decoder.norm.weight),
    ]
    if not model.config.tie_word_embeddings:
        views.append(("lm_head.weight", model.lm_head.weight))
    for index, block in enumerate(decoder.layers):
        gate, up = block.mlp.in_proj.weight.detach().chunk(2)
        own = [
            ("attn_norm.weight", block.mixer_norm.weight),
            ("mlp_norm.weight", block.mlp_norm.weight),
            ("mlp.gate_proj.weight", gate),
            ("mlp.up_proj.weight", up),
            ("mlp.down_proj.weight", block.mlp.out_proj.weight),
            *((f"attn.{name}", x) for name, x in _mixer_views(block.mixer, one_projection)),
        ]
        views += [(f"model.layers.{index}.{name}", x) for name, x in own]
    return [(name, x.detach()) for name, x in views]


def _mixer_views(layer: Any, one_projection: bool) -> list[tuple[str, Tensor]]:
    config: LayerConfig = layer.config
    views = [
        ("A_log", layer.dynamics.A_log),
        ("dt_bias", layer.dynamics.dt_bias),
        ("o_norm.weight", layer.out_norm.weight),
        ("o_proj.weight", layer.out_proj.weight),
    ]
    if config.conv_size:
        taps = layer.conv.weight.detach()[:, None].split(layer.qkv_widths)
        views += [(f"{name}_conv1d.weight", x) for name, x in zip("qkv", taps, strict=True)]
    if config.routed:
        views.append(("gate.weight", layer.router.weight))
    for part, weight in layer.projections().items():
        letter = _PROJECTIONS[part]
        if weight.ndim == 2:
            views.append((f"{letter}_proj.weight", weight))
            continue
        for memory, own in enumerate(weight):
            is_shared = one_projection or memory == config.num_memories
            name = f"shared_{letter}" if is_shared else f"{letter}_proj.{memory}"
            views.append((f"{name}.weight", own))
    return views
