"""Shows a training run's progress: a live bar on a terminal, and occasional lines in a log."""

import time
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from memlayers.cli.output import stderr

SECONDS_BETWEEN_LINES = 10


class TrainingProgress:
    def __init__(self) -> None:
        self.bar = Progress(BarColumn(20), TextColumn("{task.description}"), console=stderr)
        self.task = self.bar.add_task("")
        self.reported_step, self.reported_at, self.printed_at = 0, 0.0, -float("inf")

    def update(self, step: int, steps: int, figures: dict[str, float]) -> None:
        if "valid_perplexity" in figures:
            stderr.print(f"step {step}: validation perplexity {figures['valid_perplexity']:.2f}")
            return
        now = time.monotonic()
        line = f"step {step}/{steps}  loss {figures['loss']:.3f}"
        if 0 < self.reported_step < step:  # a run's first report has the speed of compiling
            left = (steps - step) * (now - self.reported_at) / (step - self.reported_step)
            speed = figures["tokens_per_second"]
            line += f"  {speed:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        self.reported_step, self.reported_at = step, now
        if stderr.is_terminal:
            self.bar.update(self.task, completed=step, total=steps, description=line)
            self.bar.start()
        elif step == steps or now - self.printed_at >= SECONDS_BETWEEN_LINES:
            stderr.print(line)
            self.printed_at = now

    def close(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()
