"""The tiny model of the synthetic tasks, with its training and scoring."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers import MemoryConfig, MemoryLayer
from memlayers.experiments.addressed_mixer import AddressedAttention, AddressedMemory
from memlayers.experiments.runs import Figures, Request, Run, set_starts, sizes_of
from memlayers.layers import Attention, LayerOutput
from memlayers.layers.linear import INIT_STD, uses_kernels
from memlayers.layers.norm import Norm
from memlayers.model.causal_lm import total_cross_entropy
from memlayers.model.config import ATTENTION
from memlayers.model.decoder import MLP
from memlayers.tasks.addressed import QUERY
from memlayers.training.loop import Trainer
from memlayers.training.losses import Batch, Loss
from memlayers.training.settings import TrainSettings

TEST_SEED = 2605  # every model is tested on the same rows
TEST_BATCH = 64

Task = Callable[[int, torch.device], Batch]  # draws so many rows, on the device


class RecallModel(nn.Module):
    """Pre-norm blocks with tied embeddings, and logits only where a task asks.

    With `fixed`, it takes its addresses from the task, as `AddressedMemory` describes. Without,
    it has the library's own layers, and no MLP.
    """

    def __init__(self, config: MemoryConfig, fixed: dict[str, float] | None = None) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.embed = nn.Embedding(config.vocab_size, width)
        nn.init.normal_(self.embed.weight, std=INIT_STD)
        self.mixers = nn.ModuleList(_mixer(config, name, fixed) for name in config.mixers)
        self.mlps = nn.ModuleList(MLP(config) for _ in config.mixers if fixed is not None)
        self.mixer_norms, self.mlp_norms = (
            nn.ModuleList(Norm(width, config.norm_eps) for _ in modules)
            for modules in (self.mixers, self.mlps)
        )
        self.norm = Norm(width, config.norm_eps)

    def forward(self, batch: Batch, **options: Any) -> tuple[Tensor, list[LayerOutput]]:
        """The logits at the batch's `positions`, and what each mixer gave with these `options`."""
        x, outputs = self.embed(batch["input_ids"]), []
        fused = uses_kernels(self.config.backend, x)
        given = options | {"return_state": False}
        if "addresses" in batch:  # a query has no key, so it writes nothing
            writes = batch["input_ids"][..., None] != QUERY
            given = {"q": batch["addresses"], "k": batch["addresses"] * writes}
        for index, mixer in enumerate(self.mixers):
            outputs.append(mixer(self.mixer_norms[index](x, fused), **given))
            x = x + outputs[-1].hidden
            if self.mlps:
                x = x + self.mlps[index](self.mlp_norms[index](x, fused), fused)
        asked = x.gather(1, batch["positions"][..., None].expand(-1, -1, x.shape[2]))
        return F.linear(self.norm(asked, fused), self.embed.weight), outputs


def _mixer(config: MemoryConfig, name: str, fixed: dict[str, float] | None) -> nn.Module:
    if name == ATTENTION:
        kind = Attention if fixed is None else AddressedAttention
        return kind(config.hidden_size, config.head_dim)
    layer = config.layer_config(name)
    return MemoryLayer(layer, config.backend) if fixed is None else AddressedMemory(layer, fixed)


def recall_loss(model: Any, batch: Batch) -> Loss:
    logits, outputs = model(batch)
    answers = batch["answers"]
    total = total_cross_entropy(logits.flatten(0, 1), answers.flatten(), model.config.backend)
    loss = total / answers.numel()
    figures = {"loss": loss, "accuracy": (logits.argmax(2) == answers).float().mean()}
    if "rivals" in batch and not model.training:
        chances = logits.float().softmax(2).gather(2, torch.stack([answers, batch["rivals"]], 2))
        figures["margin"] = (chances[..., 0] - chances[..., 1]).mean()
    balance_loss = torch.stack([output.balance_loss for output in outputs]).mean()
    objective = loss + model.config.balance_weight * balance_loss
    return Loss(objective, figures, torch.full_like(loss, answers.numel()))


def train(run: Run, request: Request, tasks: Sequence[Task]) -> tuple[Trainer, Figures]:
    """Trains on fresh rows of each task in turn, until the last step or the run's "solved"."""
    settings = TrainSettings(**run["train"])
    settings = replace(settings, log_every=max(len(tasks), run["train"]["steps"] // 25))
    torch.manual_seed(settings.seed)
    model = RecallModel(MemoryConfig.from_preset(**run["model"]), run.get("fixed"))
    set_starts(model, run)
    trainer = Trainer(model, settings, recall_loss, cuda_graph=request.cuda_graph)

    def fresh_rows(rows: range) -> Batch:
        return tasks[trainer.step % len(tasks)](len(rows), trainer.device)

    curve = {}
    for report in trainer.train(fresh_rows):
        curve[report.step] = report.figures["accuracy"]  # on rows that it had not seen
        if curve[report.step] > run.get("solved", 1):
            break
    return trainer, {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "state_size": sizes_of(run["model"])["state_size"],
        "steps": trainer.step,
        "train_accuracy": curve,
    }


def held_out(trainer: Trainer, task: Task, rows: int) -> list[Batch]:
    torch.manual_seed(TEST_SEED)
    return [task(min(TEST_BATCH, rows - n), trainer.device) for n in range(0, rows, TEST_BATCH)]


def score(trainer: Trainer, tasks: dict[Any, Task], rows: int) -> Figures:
    """Each of the loss's figures, as a curve over the keys of `tasks`."""
    scores = {x: trainer.evaluate(held_out(trainer, task, rows)) for x, task in tasks.items()}
    names = next(iter(scores.values()))
    return {name: {x: figures[name] for x, figures in scores.items()} for name in names}
