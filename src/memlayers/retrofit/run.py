"""A whole retrofit: the student, its controls and the report. What `memlayers retrofit` does."""

import hashlib
import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memlayers.model import MemoryConfig, MemoryForCausalLM
from memlayers.model.convert import load_any
from memlayers.retrofit.distillation import NEXT_TOKEN, Distiller, Schedule, Weights
from memlayers.retrofit.report import Exam, Scores, compare, write_pages
from memlayers.retrofit.settings import RetrofitSettings, load_settings
from memlayers.retrofit.surgery import Swap, assemble, load_teacher, set_carry
from memlayers.training import driver
from memlayers.training.batches import PackedRows
from memlayers.training.checkpoints import stop_on_signals
from memlayers.training.documents import find_sources
from memlayers.training.folder import RunFolder
from memlayers.training.loop import Trainer, compute_dtype
from memlayers.training.losses import Batch, Loss
from memlayers.training.parallel import make_accelerator
from memlayers.training.plan import planned_steps
from memlayers.training.storage import read_record, write_record
from memlayers.training.tokenizer import load_tokenizer
from memlayers.training.tokens import Corpus

logger = logging.getLogger(__name__)

REPORT, HEAT_MAP, CONTROLS = "report.json", "gains.png", "controls"
EXACT_NEXT_TOKEN = 0.5  # a student that starts as its teacher has nothing to learn by imitation
CHECKED_TOKENS = 128  # on which the start's logits are compared with the teacher's
MANY_PASSES = 4

_KEYWORDS = {
    "retrofit": ("layers", "start", "next_token", "controls"),
    "model": ("preset", "learned_carry"),
    "data": ("valid", "tokenizer", "context"),
    "train": ("batch_size", "learning_rate", "epochs", "steps", "seed"),
    "report": ("lengths", "samples"),
}
_SETTING_OF = {key: f"{table}.{key}" for table, keys in _KEYWORDS.items() for key in keys} | {
    "teacher": "retrofit.teacher",
    "text": "data.train",
    "long_text": "report.text",
    "report": "report.enabled",
}


def retrofit(
    teacher: str | Path | None,
    text: str | Path | Sequence[str | Path] | None,
    out: str | Path,
    *,
    config: str | None = None,
    settings: dict[str, Any] | None = None,
    overwrite: bool = False,
    on_progress: driver.ProgressCallback | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Trains the student into `out`, then its controls, and returns the report. It resumes.

    `options` are the command's, such as `layers=[5, 11]` or `steps=1000`. `settings` are those of
    its `--set`, such as {"train.warmup": 0.02}. With several processes, the first one reports.
    """
    given = {"teacher": teacher, "text": text, **options}
    overrides = {
        _SETTING_OF.get(name, name): _plain(x) for name, x in given.items() if x is not None
    }
    whole = load_settings(config, overrides | (settings or {}))
    out = Path(out)
    folder = RunFolder(out, overwrite, REPORT)
    if folder.result.exists() and "retrofit" not in read_record(folder.record)["settings"]:
        folder = RunFolder(out, overwrite)  # a finished run of `train` has no report to wait for
    job, arms, exam = _prepare(whole, folder)
    accelerator = make_accelerator()
    if accelerator.is_main_process and (overwrite or not _has_progress(folder)):
        shutil.rmtree(out / CONTROLS, ignore_errors=True)
        for name in (REPORT, "report.md", HEAT_MAP):
            (out / name).unlink(missing_ok=True)
    accelerator.wait_for_everyone()

    report: dict[str, Any] = {"teacher": whole.retrofit.teacher, "runs": {}}
    folders = {name: out / CONTROLS / name for name in arms} | {"student": out}
    for name, arm in arms.items():
        own = folder if name == "student" else RunFolder(folders[name], last_file=REPORT)
        report["runs"][name] = train_arm(name, arm, job, own, on_progress)
    if not accelerator.is_main_process:
        return report
    if exam is not None:
        student, *controls = arms
        scores = {}
        for name in ("teacher", *controls, student):
            logger.info("Scoring %s", name)
            scores[name] = score(folders.get(name, job.teacher), exam, whole.train.precision)
        pairs = [(student, name) for name in (*controls, "teacher")]
        report |= compare(scores, pairs)
        write_pages(report, out, {HEAT_MAP: pairs[0]})
    write_record(out / REPORT, report)
    return report


class Arm(NamedTuple):
    """A student or a control."""

    swap: Swap
    schedule: Schedule

    @classmethod
    def student(cls, settings: RetrofitSettings, teacher: MemoryConfig) -> "Arm":
        method, options = settings.retrofit, dict(settings.model)
        swap = Swap.plan(teacher, method.layers, options.pop("preset"), method.start, options)
        next_token = method.next_token
        if next_token is None:
            next_token = EXACT_NEXT_TOKEN if swap.exact else 0.0
        if swap.exact:
            return cls(swap, Schedule(next_token, ramp=method.ramp))
        return cls(swap, Schedule(next_token, phase_a=method.phase_a))

    def controls(self, teacher: MemoryConfig, which: str) -> dict[str, "Arm"]:
        """The teacher's own layers, trained with the student's loss, and with next-token loss."""
        schedules = {"matched": replace(self.schedule, ramp=0.0), "next-token": Schedule(1.0)}
        if which == "both" and len(set(schedules.values())) == 1:
            which = "matched"
        return {
            f"{name}-control": Arm(Swap(self.swap.layers, teacher), schedule)
            for name, schedule in schedules.items()
            if which in (name, "both")
        }


@dataclass(frozen=True)
class Job:
    """What a student and its controls have in common."""

    settings: RetrofitSettings  # with the number of steps
    teacher: Path
    corpus: Corpus
    rows: PackedRows
    valid: PackedRows


def train_arm(
    name: str,
    arm: Arm,
    job: Job,
    folder: RunFolder,
    on_progress: driver.ProgressCallback | None = None,
) -> dict[str, Any]:
    """Trains and saves one model, unless `folder` has it already, and returns its figures."""
    (swap, schedule), train = arm, job.settings.train
    teacher = load_teacher(job.teacher)  # afresh, since a trainer may shard it
    result = {
        "layers": swap.layers,
        "preset": swap.preset,
        "start": "exact" if swap.exact else "paper",
        **asdict(schedule),
    }
    method = result | {"teacher's digest": _digest(teacher)}
    options = swap.config.mixer_options.get(swap.preset, {})
    identity = driver.run_identity(train, job.corpus, job.rows, retrofit=method, model=options)
    if folder.result.exists() and not folder.overwrite:
        folder.check_identity(identity)
        return read_record(folder.result)

    torch.manual_seed(train.seed)
    layers = swap.new_layers(teacher)
    ids = job.rows(range(1))["input_ids"][:, :CHECKED_TOKENS]
    result["start_logit_error"] = _logit_error(teacher, swap.at_start(teacher, layers), ids)

    def loss(model: nn.Module, batch: Batch, weights: Weights | None = None) -> Loss:
        if swap.lifts_carry:
            set_carry(layers.values(), schedule.carry(trainer.step, trainer.steps), trainer.device)
        return model(batch, weights or schedule.weights(trainer.step, trainer.steps))

    accelerator = driver.start_accelerator(train.tracker, folder.path)
    trainer = Trainer(Distiller(teacher, layers), train, loss, accelerator)
    tokens_per_step = train.batch_size * job.rows.context
    result["trained_parameters"] = sum(weight.numel() for weight in trainer.parameters)
    result |= driver.describe_trainer(trainer, tokens_per_step)
    logger.info(
        "Training {name} (layers {layers}, {start} start, {trained_parameters:,} parameters) "
        "for {steps:,} steps on {device}, {precision}".format(name=name, **result)
    )
    next_token_loss = partial(loss, weights=NEXT_TOKEN)
    validate = partial(driver.validation_figures, trainer, job.valid, next_token_loss)
    result["start_perplexity"] = validate()["valid_perplexity"]
    logger.info("Validation perplexity at the start: %.2f", result["start_perplexity"])
    driver.resume_or_begin(trainer, folder, identity, asdict(job.settings))
    with stop_on_signals(trainer):
        result |= driver.run_to_end(
            trainer, job.rows, validate, folder, tokens_per_step, on_progress
        )
        save = partial(_save, swap.config, teacher.generation_config.eos_token_id)
        driver.finish_run(trainer, folder, save, job.corpus.tokenizer, result)
    accelerator.free_memory()
    return result


def score(folder: Path, exam: Exam, precision: str) -> Scores:
    model: Any = load_teacher(folder)
    device = make_accelerator().device
    return exam.score(model.to(device, compute_dtype(precision, device)))


def _prepare(
    settings: RetrofitSettings, folder: RunFolder
) -> tuple[Job, dict[str, Arm], Exam | None]:
    """Every refusal happens here, before any training."""
    data, train, source = settings.data, settings.train, settings.retrofit.teacher
    if not (source and data.train):
        raise ValueError("name a teacher, and some text to train on")
    find_sources([*data.train, *data.valid, *settings.report.text])
    teacher, teacher_folder = load_any(source)
    paths = teacher_folder.resolve(), folder.path.resolve()
    if paths[0].is_relative_to(paths[1]) or paths[1].is_relative_to(paths[0]):
        raise ValueError(f"{folder.path}: the output must lie apart from the teacher's folder")
    student = Arm.student(settings, teacher.config)
    new, old = student.swap.config, teacher.config
    if (new.mixers, new.mixer_options) == (old.mixers, old.mixer_options):
        logger.warning("These layers are %s already, so this only trains them", student.swap.preset)
    arms = {"student": student} | student.controls(teacher.config, settings.retrofit.controls)
    tokenizer = load_tokenizer(data.tokenizer or teacher_folder)
    if len(tokenizer) > teacher.config.vocab_size:
        raise ValueError(
            f"the tokenizer has {len(tokenizer):,} tokens, "
            f"and the teacher only {teacher.config.vocab_size:,}"
        )

    accelerator = make_accelerator()
    with accelerator.main_process_first():
        corpus, rows, valid = driver.prepare_rows(data, train.seed, folder, tokenizer)
    if rows.rows_per_epoch < train.batch_size:
        raise ValueError(
            f"too little text: {len(rows.ids):,} tokens to train on do not fill one batch of "
            f"{train.batch_size} × {data.context:,}; add text, or lower --batch-size or --context"
        )
    steps = planned_steps(settings, len(rows.ids))
    if (passes := steps * train.batch_size / rows.rows_per_epoch) > MANY_PASSES:
        logger.warning("These steps read the text %.0f times; the layers may memorise it", passes)
    exam = None
    if settings.report.enabled:
        exam = Exam(settings, tokenizer, rows, valid, accelerator.device, teacher.num_parameters())
    settings = replace(settings, train=replace(train, steps=steps))
    return Job(settings, teacher_folder, corpus, rows, valid), arms, exam


def _has_progress(folder: RunFolder) -> bool:
    return folder.result.exists() or folder.latest_checkpoint() is not None


def _plain(value: Any) -> Any:
    """Paths as text and sequences as lists, as a TOML file would give them."""
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().numpy().data)
    return digest.hexdigest()[:16]


@torch.no_grad()
def _logit_error(teacher: MemoryForCausalLM, student: MemoryForCausalLM, ids: Tensor) -> float:
    wanted, got = (model(ids, use_cache=False).logits for model in (teacher, student))
    return float((got - wanted).abs().max())


def _save(config: MemoryConfig, ends: Any, weights: dict[str, Tensor], out: Path) -> None:
    """From a `Distiller`'s weights. `ends` are the tokens at which the teacher stops."""
    parts = (
        {name.removeprefix(part): x for name, x in weights.items() if name.startswith(part)}
        for part in ("teacher.", "layers.")
    )
    model = assemble(config, *parts)
    model.generation_config.eos_token_id = ends
    model.save_pretrained(out)
