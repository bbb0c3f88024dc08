"""Puts new mixers into a trained model: their options, their starting weights, and the swap."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from memlayers import layers as presets
from memlayers.layers import Attention, LayerConfig, MemoryLayer
from memlayers.layers.recurrence import UNTUNED_WRITE_BIAS
from memlayers.model import MemoryConfig, MemoryForCausalLM
from memlayers.model.config import ATTENTION
from memlayers.model.convert import load_any
from memlayers.names import check_choice

EVERY = 6  # by default, the last layer of each so many is replaced

_BLOCK = ("num_key_heads", "expand_v", "conv_size")
_DYNAMICS = ("dynamics", "dynamics_rank")
_FILTER = ("noise_groups", "prior_var", "carry", "learned_carry")
_ROUTING = ("num_memories", "top_k", "shared_memory")


def load_teacher(source: str | Path) -> MemoryForCausalLM:
    """One of our checkpoints, FLA's or a Llama-style one, from a folder or the Hub, in float32."""
    return load_any(source)[0].float()


def start_student(
    teacher: MemoryForCausalLM,
    layers: Sequence[int] = (),
    preset: str | None = None,
    start: str = "auto",
    **options: Any,
) -> MemoryForCausalLM:
    """The student before any training. It shares the weights that it keeps with `teacher`."""
    swap = Swap.plan(teacher.config, layers, preset, start, options)
    return swap.at_start(teacher, swap.new_layers(teacher))


@dataclass(frozen=True)
class Swap:
    """Which layers change, and into what."""

    layers: list[int]
    config: MemoryConfig  # of the finished student
    preset: str | None = None  # None keeps the teacher's own layers, as a control does
    exact: bool = True
    lifts_carry: bool = False  # whether the new layers start at a carry of 0

    @classmethod
    def plan(
        cls,
        teacher: MemoryConfig,
        layers: Sequence[int],
        preset: str | None,
        start: str,
        options: Mapping[str, Any],
    ) -> "Swap":
        check_choice("start", start, ("auto", "exact", "paper"))
        layers = _checked_layers(layers, teacher.num_hidden_layers)
        kinds = [teacher.mixers[index] for index in layers]
        old = [teacher.layer_config(kind) for kind in kinds if kind != ATTENTION]
        preset = preset or ("mom_bayesian" if old and old[0].routed else "bayesian")
        check_choice("layer preset", preset, presets.PRESETS)
        inherited = _inherited_options(old[0], presets.PRESETS[preset]) if old else {}
        joins_others = teacher.mixers.count(preset) > kinds.count(preset)
        if joins_others:  # a model has one set of options for each preset
            inherited = teacher.mixer_options[preset]
        config = _with_mixer(teacher, layers, preset, inherited | dict(options))
        new = config.layer_config(preset)
        if new.learned_carry and new.rule != "bayesian":
            raise ValueError(f"{preset} layers have no carry to learn; only Bayesian ones do")

        differences = [name for one in old for name in _differences(one, new)]
        if len({one.rule for one in old}) > 1:  # the new layers' carries rise together
            differences.append("rule")
        if start == "exact" and (ATTENTION in kinds or differences):
            cause = f"another {differences[0]}" if differences else "attention"
            raise ValueError(
                f"{preset} layers cannot start as the teacher's, which have {cause}; "
                "use --start paper"
            )
        exact = start != "paper" and ATTENTION not in kinds and not differences
        lifts_carry = exact and old[0].rule != new.rule
        if lifts_carry and not joins_others:  # it costs less perplexity; see docs/results.md
            options = inherited | {"learned_carry": True} | dict(options)
            config = _with_mixer(teacher, layers, preset, options)
        return cls(layers, config, preset, exact, lifts_carry)

    def new_layers(self, teacher: MemoryForCausalLM) -> nn.ModuleDict:
        """By index. Each starts with every weight that has a counterpart in the teacher's layer."""
        made = nn.ModuleDict()
        for index in self.layers:
            old: Any = teacher.model.layers[index].mixer
            if self.preset is None:
                made[str(index)] = deepcopy(old).requires_grad_()
                continue
            made[str(index)] = new = MemoryLayer(self.config.layer_config(self.preset))
            with torch.no_grad():
                if isinstance(old, Attention):
                    _copy_attention(old, new)
                else:
                    _copy_memory(old, new, self.exact)
        return made

    def at_start(self, teacher: MemoryForCausalLM, layers: nn.ModuleDict) -> MemoryForCausalLM:
        config = deepcopy(self.config)
        # The config can hold the carry of 0 only if no layer that is kept would take it too.
        if self.lifts_carry and self.preset not in teacher.config.mixers:
            config.mixer_options[self.preset]["carry"] = 0.0
        model: Any = assemble(config, teacher.state_dict(), layers.state_dict())
        if self.lifts_carry:
            set_carry([model.model.layers[i].mixer for i in self.layers], 0.0, model.device)
        return model


def assemble(
    config: MemoryConfig, teacher: Mapping[str, Tensor], layers: Mapping[str, Tensor]
) -> MemoryForCausalLM:
    """A model that holds these very tensors. The names in `layers` start with an index."""
    new = {"model.layers." + name.replace(".", ".mixer.", 1): x for name, x in layers.items()}
    replaced = tuple({name.partition(".mixer.")[0] + ".mixer." for name in new})
    kept = {name: x for name, x in teacher.items() if not name.startswith(replaced)}
    with torch.device("meta"):
        model = MemoryForCausalLM(config)
    model.load_state_dict(kept | new, assign=True)
    model.tie_weights()
    return model.eval()


def _checked_layers(layers: Sequence[int], depth: int) -> list[int]:
    for index in layers:
        if not 0 <= index < depth:
            raise ValueError(f"layer {index} is out of range: the teacher has 0 to {depth - 1}")
    return sorted(set(layers)) or list(range(min(EVERY, depth) - 1, depth, EVERY))


def _inherited_options(old: LayerConfig, preset: dict[str, Any]) -> dict[str, Any]:
    """The teacher's options, wherever they are not what makes the preset what it is."""
    names = [name for name in _BLOCK if name not in preset]
    if preset["rule"] == "bayesian" or preset["dynamics"] == old.dynamics:
        names += _DYNAMICS
    if preset["rule"] == old.rule:
        names += _FILTER
    if old.routed and "num_memories" in preset:
        names += _ROUTING
    return {name: getattr(old, name) for name in names}


def _with_mixer(
    teacher: MemoryConfig, layers: list[int], preset: str, options: dict[str, Any]
) -> MemoryConfig:
    if "hidden_size" in options:
        raise ValueError("the teacher fixes model.hidden_size")
    mixers = [preset if index in layers else old for index, old in enumerate(teacher.mixers)]
    kept = {old for index, old in enumerate(teacher.mixers) if index not in layers}
    others = {name: given for name, given in teacher.mixer_options.items() if name in kept}
    changes = {"mixers": mixers, "mixer_options": others | {preset: options}}
    config = MemoryConfig.from_dict(deepcopy(teacher.to_dict() | changes))
    if preset in kept and config.layer_config(preset) != teacher.layer_config(preset):
        raise ValueError(
            f"the teacher's other {preset} layers have other options than the new ones would, and "
            "a model has one set for each preset; replace them all, or choose another preset"
        )
    return config


def _differences(old: LayerConfig, new: LayerConfig) -> list[str]:
    """The options that keep `new` from computing what `old` does."""
    free: list[str] = []
    if (old.rule, new.rule) == ("delta", "bayesian"):  # by a carry of 0
        free += ["rule", *_FILTER]
    if not old.routed and new.shared_memory:  # by routed memories that stay empty
        free += _ROUTING
    return [n for n, value in asdict(old).items() if n not in free and value != getattr(new, n)]


def _copy_memory(old: MemoryLayer, new: MemoryLayer, exact: bool) -> None:
    given, wanted = (layer.projections() | layer.state_dict() for layer in (old, new))
    unrelated = ["in_proj", "memory_proj"]  # `projections` has their parts by name
    if old.config.dynamics != new.config.dynamics:
        unrelated += ["dynamics", "decay"]
    if "write" in given and old.config.rule != new.config.rule:
        given["write"] = given["write"].repeat_interleave(new.config.noise_groups, -2)
    for name, target in wanted.items():
        if name in given and not name.startswith(tuple(unrelated)):
            source = given[name]
            if source.ndim == 3 and source.shape != target.shape:
                source = source[-1]  # the shared memory's
            if source.shape in (target.shape, target.shape[1:]):
                target.copy_(source)
    if old.config.rule != new.config.rule == "bayesian":
        new.rule.write_bias.fill_(0 if exact else UNTUNED_WRITE_BIAS)
    if exact and new.config.routed and not old.config.routed:
        wanted["v"][:-1] = 0


def _copy_attention(old: Attention, new: MemoryLayer) -> None:
    """The gate starts closed, so the student starts as the teacher without this mixer."""
    wanted = new.projections() | {"out": new.out_proj.weight}
    given = dict(zip("qkv", old.in_proj.weight.chunk(3), strict=True), out=old.out_proj.weight)
    for name, source in given.items():
        if wanted[name].shape[-2:] == source.shape:
            wanted[name].copy_(source)
    wanted["gate"].zero_()
    if new.config.conv_size:
        new.conv.weight.zero_()[:, -1] = 1


def set_carry(layers: Iterable[Any], share: float, device: torch.device) -> None:
    """Gives Bayesian layers this share of their config's carry."""
    for layer in layers:
        carry = share * layer.config.carry
        # A tensor, so that a compiled model is not compiled again for each value.
        log_carry = torch.full((), math.log(carry) if carry else -math.inf, device=device)
        layer.rule.log_carry = None if carry == 1 else log_carry
