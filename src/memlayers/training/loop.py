"""The one training loop. What is learned comes from outside, as a batch source and a loss."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.tensor import DTensor

from memlayers.training.graphs import CapturedStep
from memlayers.training.losses import Batch, Loss, LossFunction, next_token_loss
from memlayers.training.parallel import distribute, gradient_exchange, make_accelerator, reshard
from memlayers.training.settings import TrainSettings

# Gives the rows with these numbers, on any device. Step s takes rows from s · batch_size on.
BatchSource = Callable[[range], Batch]
_Term = tuple[dict[str, Tensor], Tensor]  # figures, and their weight in a mean


@dataclass(frozen=True)
class Report:
    """The steps since the last report, averaged over all processes."""

    step: int
    steps_covered: int
    seconds: float
    figures: dict[str, float]  # the loss's own, with grad_norm and learning_rate
    stop_requested: bool

    def passed(self, interval: int) -> bool:
        """Whether one of these steps is a multiple of `interval`."""
        return self.step % interval < self.steps_covered


class Trainer:
    """AdamW on a transformers model's trainable parameters, in one process or many.

    The rate, the data and the random state are functions of `step`. So that number, the weights
    and the optimiser's moments are all that a checkpoint needs.

    With `cuda_graph`, a GPU replays each step as one graph, of which there is one for each shape of
    batch. The model and the loss must then depend on nothing that changes but tensors, in place.
    """

    def __init__(
        self,
        model: Any,
        settings: TrainSettings,
        loss: LossFunction = next_token_loss,
        accelerator: Accelerator | None = None,
        *,
        cuda_graph: bool = False,
    ) -> None:
        if settings.steps is None:
            raise ValueError("the loop needs settings.steps")
        self.model, self.settings, self.loss = model, settings, loss
        self.accelerator = accelerator or make_accelerator()
        self.device: torch.device = self.accelerator.device
        self.dtype = compute_dtype(settings.precision, self.device)
        self.step, self.steps = 0, settings.steps
        self.stop_requested = False  # any process may set it; the next report tells them all
        self.peak_rate = settings.learning_rate or min(3e-3, 1 / model.config.hidden_size)
        self.micro_batches = _share_of_batch(settings, self.accelerator)
        is_wrapped = settings.compile or settings.activation_checkpointing
        if cuda_graph and (is_wrapped or self.accelerator.use_distributed):
            raise ValueError(
                "a CUDA graph needs one process, with no compile or activation_checkpointing"
            )

        if settings.activation_checkpointing:
            # Later transformers 5 releases have the first name, and warn about the second.
            enable = getattr(model, "activation_checkpointing_enable", None)
            enable = enable or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        self.module = distribute(model, self.accelerator, shard=settings.parallelism == "fsdp")
        if settings.compile:
            self.module.compile()
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        # Norms, biases, decay rates and noise levels have no reason to be pulled towards zero.
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters if p.ndim >= 2]},
            {"params": [p for p in self.parameters if p.ndim < 2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            [group for group in groups if group["params"]],
            lr=self.peak_rate,
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self.captured: CapturedStep | None = None
        if cuda_graph and self.device.type == "cuda":
            self.captured = CapturedStep(self._recordable_update, self.device)
            self._rate = torch.zeros((), dtype=torch.float32, device=self.device)

    def train(self, batches: BatchSource) -> Iterator[Report]:
        """Trains to the last step, and reports after the first and then every `log_every`.

        The host waits for the device only to report. At a report the weights are known to be
        sound, so the caller may validate, save or leave.
        """
        while self.step < self.steps:
            first, started, means = self.step, time.perf_counter(), _Means()
            every = self.settings.log_every if first else 1
            last = min(self.steps, (first // every + 1) * every)
            self.module.train()
            while self.step < last:
                self._take_step(batches, means)
                if self.stop_requested and not self.accelerator.use_distributed:
                    break
            stop = torch.full((), float(self.stop_requested), device=self.device)
            means.add({"stop": stop}, torch.ones_like(stop))
            figures = means.collect(self.accelerator, f"in steps {first + 1} to {self.step}")
            stop_requested = figures.pop("stop") > 0
            figures["learning_rate"] = self.learning_rate(self.step - 1)
            seconds = time.perf_counter() - started
            yield Report(self.step, self.step - first, seconds, figures, stop_requested)

    @torch.no_grad()
    def evaluate(
        self, batches: Iterable[Batch], loss: LossFunction | None = None
    ) -> dict[str, float]:
        """The loss's figures over all processes, which must each bring equally many batches."""
        self.module.eval()
        means = _Means()
        for batch in batches:
            result = self._run(loss or self.loss, self._on_device(batch))
            means.add(result.figures, result.weight)
        reshard(self.module)
        return means.collect(self.accelerator, f"in validation after step {self.step}")

    def autocast(self) -> torch.autocast:
        """The precision of training, for other calls of the model."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def learning_rate(self, step: int) -> float:
        """A linear rise to the peak, then half a cosine down to the final rate."""
        warmup = math.ceil(self.settings.warmup * self.steps)
        if step < warmup:
            return self.peak_rate * (step + 1) / warmup
        cosine = (1 + math.cos(math.pi * (step - warmup) / max(1, self.steps - warmup - 1))) / 2
        floor = self.settings.final_learning_rate
        return self.peak_rate * (floor + (1 - floor) * cosine)

    def _take_step(self, batches: BatchSource, means: "_Means") -> None:
        self._seed_step()
        first_row, rate = self.step * self.settings.batch_size, self.learning_rate(self.step)
        inputs = (
            self._on_device(batches(range(first_row + rows.start, first_row + rows.stop)))
            for rows in self.micro_batches
        )
        if self.captured:
            self._rate.fill_(rate)
            terms = self.captured(list(inputs))
        else:
            self._set_options(lr=rate)
            terms = self._update(inputs)
        for figures, weight in terms:
            means.add(figures, weight)
        self.step += 1

    def _update(self, inputs: Iterable[Batch]) -> list[_Term]:
        """One optimiser step, over these micro-batches."""
        own_rows, terms = sum(map(len, self.micro_batches)), []
        for rows, batch in zip(self.micro_batches, inputs, strict=True):
            with gradient_exchange(self.module, enabled=rows is self.micro_batches[-1]):
                result = self._run(self.loss, batch)
                (result.objective * (len(rows) / own_rows)).backward()
            terms.append(({name: x.detach() for name, x in result.figures.items()}, result.weight))
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.settings.max_grad_norm)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        self.optimizer.step()
        self.optimizer.zero_grad()
        return [*terms, ({"grad_norm": norm}, torch.ones_like(norm))]

    def _recordable_update(self, inputs: list[Batch]) -> list[_Term]:
        """A graph reads its rate from the device. Checkpoints still get the plain options."""
        self._set_options(lr=self._rate, capturable=torch.cuda.is_current_stream_capturing())
        try:
            return self._update(inputs)
        finally:
            self._set_options(lr=self.peak_rate, capturable=False)

    def _set_options(self, **options: Any) -> None:
        for group in self.optimizer.param_groups:
            group.update(options)

    def _seed_step(self) -> None:
        seed = hash((self.settings.seed, self.step, self.accelerator.process_index)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _run(self, loss: LossFunction, batch: Batch) -> Loss:
        with self.autocast():
            return loss(self.module, batch)

    def _on_device(self, batch: Batch) -> Batch:
        if self.device.type != "cuda":
            return {name: x.to(self.device) for name, x in batch.items()}
        # Only a copy from pinned memory leaves the host free to run ahead.
        pinned = {name: x.pin_memory() if x.is_cpu else x for name, x in batch.items()}
        return {name: x.to(self.device, non_blocking=True) for name, x in pinned.items()}


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """By default, bfloat16 on the GPUs that have it, and float32 elsewhere."""
    if precision != "auto":
        return getattr(torch, precision)
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _share_of_batch(settings: TrainSettings, accelerator: Accelerator) -> list[range]:
    """This process's rows of a batch, as micro-batches."""
    share, rest = divmod(settings.batch_size, accelerator.num_processes)
    if rest:
        raise ValueError(
            f"train.batch_size is {settings.batch_size}, "
            f"which {accelerator.num_processes} processes cannot share equally"
        )
    rows = range(accelerator.process_index * share, (accelerator.process_index + 1) * share)
    size = settings.micro_batch_size or share
    return [rows[start : start + size] for start in range(0, share, size)]


class _Means:
    """Weighted means that stay on the device until they are asked for."""

    def __init__(self) -> None:
        self.terms: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def add(self, figures: dict[str, Tensor], weight: Tensor) -> None:
        for name, value in figures.items():
            self.terms[name].append((value.detach(), weight))

    def collect(self, accelerator: Accelerator, when: str) -> dict[str, float]:
        """The means over all processes. If one is not finite, they all raise together."""
        sums = []
        for terms in self.terms.values():
            values, weights = (torch.stack(column).float() for column in zip(*terms, strict=True))
            sums.append(torch.stack([(values * weights).sum(), weights.sum()]))
        totals, weights = accelerator.reduce(torch.stack(sums), "sum").unbind(1)
        figures = dict(zip(self.terms, (totals / weights).tolist(), strict=True))
        for name, value in figures.items():
            if not math.isfinite(value):
                raise FloatingPointError(f"{name} became {value} {when}")
        return figures
