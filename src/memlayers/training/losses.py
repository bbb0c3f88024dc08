"""What the training loop minimises. A new kind of training is a new function of this shape."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from memlayers.tasks import IGNORED

Batch = dict[str, Tensor]


class Loss(NamedTuple):
    """One micro-batch's result. All are scalars on the device, so that no step waits for them."""

    objective: Tensor  # its plain mean over micro-batches and processes is minimised
    figures: dict[str, Tensor]  # means, to report
    weight: Tensor  # how many things those are means of


LossFunction = Callable[[nn.Module, Batch], Loss]


def next_token_loss(model: nn.Module, batch: Batch) -> Loss:
    """Cross-entropy on the labelled tokens, plus the routers' balance loss."""
    output = model(**batch, use_cache=False)
    targets = batch["labels"][:, 1:] != IGNORED
    count = targets.sum()
    # Dividing by positions, and not by targets, gives every token the same weight however a batch
    # is split, with no exchange between processes.
    objective = output.lm_loss * (count / targets.numel()) + (output.loss - output.lm_loss)
    return Loss(objective, {"loss": output.lm_loss, "balance_loss": output.balance_loss}, count)
