"""What a mixer returns, and what it carries from one call to the next."""

from typing import Any, NamedTuple

from torch import Tensor

from memlayers.ops import Diagnostics


class MemoryState(NamedTuple):
    """The state of N sequences in E memories, the shared one last.

    Memory comes first because that is the order of the packed call: no step has to transpose it.
    """

    mean: Tensor  # [E, N, H, D, m]
    cov: Tensor | None = None  # [E, N, H, G, D, D], for the Bayesian rule
    conv: Tensor | None = None  # [E, N, conv_size − 1, channels], the last inputs, oldest first

    @property
    def num_sequences(self) -> int:
        return self.mean.shape[1]

    def select(self, index: Tensor) -> "MemoryState":
        """A copy that holds the sequences `index`, which may repeat."""
        index = index.to(self.mean.device)
        mean, cov, conv = (None if part is None else part[:, index] for part in self)
        assert mean is not None
        return MemoryState(mean, cov, conv)


class AttentionState(NamedTuple):
    """The S tokens that each of N sequences has seen."""

    keys: Tensor  # [N, H, S, D], already rotated
    values: Tensor  # [N, H, S, D]
    real: Tensor  # [N, S], False for padding

    @property
    def num_sequences(self) -> int:
        return self.keys.shape[0]

    def select(self, index: Tensor) -> "AttentionState":
        """A copy that holds the sequences `index`, which may repeat."""
        return AttentionState(*(part[index.to(part.device)] for part in self))


State = MemoryState | AttentionState


class LayerOutput(NamedTuple):
    hidden: Tensor  # [B, T, hidden_size], zero at padding
    state: Any  # the mixer's own kind of state, or None if none was asked for
    balance_loss: Tensor  # unweighted; zero without routing
    memories: Tensor | None = None  # [B, T, top_k], each token's choices; −1 at padding
    diagnostics: Diagnostics | None = None  # [B, T, H, G]; with routing, [B, T, slots, H, G]


def check_state(state: object, kind: type[State], shapes: list[tuple[int, ...] | None]) -> None:
    """Refuse a state that another kind of layer, or another batch, left."""
    if not isinstance(state, kind):
        raise ValueError(f"state must be a {kind.__name__}, got a {type(state).__name__}.")
    for name, part, needed in zip(kind._fields, state, shapes, strict=True):
        got = None if part is None else tuple(part.shape)
        if got != needed:
            raise ValueError(
                f"state.{name} has shape {got}, but this layer and input need {needed}: "
                "the state comes from another model or another number of sequences."
            )
