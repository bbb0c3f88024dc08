"""The model's configuration, with its presets and sizes."""

from dataclasses import asdict, fields
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from memlayers import layers
from memlayers.layers.config import LayerConfig, check_counts
from memlayers.names import check_choice

FORMAT_VERSION = 1
ATTENTION = "attention"
MOST_LAYERS = 4096

# The mixers of each preset, repeated to the model's depth.
PRESETS = {name: [name] for name in layers.PRESETS} | {
    "transformer": [ATTENTION],
    "mom_hybrid": ["mom"] * 7 + [ATTENTION],
}

_SIZE_FIELDS = ("hidden_size", "num_hidden_layers", "num_heads", "head_dim", "intermediate_size")
SIZES = {
    name: dict(zip(_SIZE_FIELDS, row, strict=True))
    for name, row in {
        "tiny": (64, 2, 2, 32, 192),
        "mini": (256, 4, 4, 64, 704),
        "small": (512, 4, 4, 128, 1408),
        "medium": (768, 12, 6, 128, 2048),
        "380m": (1024, 24, 4, 256, 2816),
        "1.3b": (2048, 24, 8, 256, 5632),
    }.items()
}

# Layer options that the model sets for all its layers, and those that each mixer has for itself.
_SHARED_OPTIONS = ("hidden_size", "num_heads", "head_dim", "norm_eps")
_MIXER_OPTIONS = [field.name for field in fields(LayerConfig) if field.name not in _SHARED_OPTIONS]


class MemoryConfig(PreTrainedConfig):
    """A decoder with one mixer a layer. See docs/models.md."""

    model_type = "memlayers"
    keys_to_ignore_at_inference: ClassVar[list[str]] = [
        "cache",
        "past_key_values",
        "lm_loss",
        "balance_loss",
    ]

    format_version: int = FORMAT_VERSION
    vocab_size: int = 32000
    hidden_size: int = 512
    num_hidden_layers: int = 4
    num_heads: int = 4
    head_dim: int = 128
    intermediate_size: int = 1408
    norm_eps: float = 1e-6
    # Layer presets or "attention", repeated to `num_hidden_layers`.
    mixers: Any = ("gated_deltanet",)
    # Layer options by mixer. They are filled in and saved in full, so that a checkpoint's meaning
    # does not depend on a preset's defaults.
    mixer_options: Any = None
    attention_head_dim: int | None = None  # None is 64, or `head_dim` if that is smaller
    rotary_base: float = 1e4
    balance_weight: float = 1e-3
    backend: str = "auto"  # belongs to a machine, so it is not saved
    use_cache: bool = True
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @classmethod
    def from_preset(cls, preset: str, size: str = "small", **overrides: Any) -> "MemoryConfig":
        """A named model. `overrides` are this class's fields, or options for each memory layer."""
        check_choice("preset", preset, PRESETS)
        check_choice("size", size, SIZES)
        for name in overrides:
            check_choice("option", name, [field.name for field in fields(cls)] + _MIXER_OPTIONS)
        options = {name: overrides.pop(name) for name in _MIXER_OPTIONS if name in overrides}
        for name in ("tie_word_embeddings", "use_cache"):  # the text "no" would count as true
            if overrides.get(name, False) not in (False, True):
                raise ValueError(f"{name} must be true or false, got {overrides[name]!r}.")
        settings: dict[str, Any] = SIZES[size] | overrides
        depth = settings["num_hidden_layers"]
        # A hybrid shallower than its pattern keeps the pattern's end, and so its attention.
        settings.setdefault("mixers", PRESETS[preset][-depth:] if isinstance(depth, int) else [])
        given = _options_by_mixer(settings.get("mixer_options"))
        memories = [mixer for mixer in settings["mixers"] if mixer != ATTENTION]
        settings["mixer_options"] = given | {
            name: options | given.get(name, {}) for name in memories
        }
        return cls(**settings)

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version != FORMAT_VERSION:
            raise ValueError(
                f"This model has format version {self.format_version}, and this release of "
                f"memlayers reads version {FORMAT_VERSION}. Upgrade memlayers."
            )
        check_counts(self, "vocab_size", *_SIZE_FIELDS)
        for name in ("norm_eps", "rotary_base", "balance_weight"):
            if not isinstance(value := getattr(self, name), int | float) or not value >= 0:
                raise ValueError(f"{name} must be a number of at least 0, got {value!r}.")
        depth = self.num_hidden_layers
        if depth > MOST_LAYERS:
            raise ValueError(f"num_hidden_layers must be at most {MOST_LAYERS}, got {depth}.")
        if not isinstance(self.mixers, list | tuple) or not 0 < len(self.mixers) <= depth:
            raise ValueError(
                f"mixers must list 1 to num_hidden_layers = {depth} names, got {self.mixers!r}."
            )
        self.mixers = [self.mixers[index % len(self.mixers)] for index in range(depth)]
        for mixer in self.mixers:
            check_choice("mixer", mixer, [*layers.PRESETS, ATTENTION])
        memories = [mixer for mixer in dict.fromkeys(self.mixers) if mixer != ATTENTION]
        self.mixer_options = _options_by_mixer(self.mixer_options)
        for mixer in self.mixer_options:
            check_choice("mixer in mixer_options", mixer, memories)
        for mixer in memories:
            resolved = asdict(self.layer_config(mixer))
            defaults = {name: resolved[name] for name in _MIXER_OPTIONS}
            self.mixer_options[mixer] = defaults | self.mixer_options.get(mixer, {})
        self.attention_head_dim = self.attention_head_dim or min(64, self.head_dim)
        super().__post_init__(**kwargs)

    def layer_config(self, mixer: str) -> LayerConfig:
        shared = {name: getattr(self, name) for name in _SHARED_OPTIONS}
        return LayerConfig.from_preset(mixer, **shared | self.mixer_options.get(mixer, {}))

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name != "backend"}


def _options_by_mixer(given: Any) -> dict[str, dict[str, Any]]:
    given = given or {}
    if not isinstance(given, dict) or not all(isinstance(one, dict) for one in given.values()):
        raise ValueError(f"mixer_options must hold a table of options by mixer, got {given!r}.")
    return dict(given)
