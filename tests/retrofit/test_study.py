from dataclasses import replace
from functools import partial

import pytest

from memlayers import MemoryConfig
from memlayers.evaluation.needles import score_needles
from memlayers.retrofit.study import run, teacher
from memlayers.retrofit.study.plan import Study
from memlayers.training.settings import DataSettings
from memlayers.training.tokens import prepare_corpus
from training.samples import documents, write_text


@pytest.fixture
def study(tmp_path):
    text = str(write_text(tmp_path / "a.txt", documents(200)))
    prepare_corpus([text], tmp_path / "tokens", DataSettings(vocab_size=300))
    sizes = {"size": "tiny", "mlp": 16, "layers": (1,), "context": 640, "short": 640}
    sizes |= {"batch_size": 1, "teacher_steps": 2, "check_every": 2, "steps": 2}
    sizes |= {"lengths": (640,), "samples": 1, "tokens": 640}
    return Study(tmp_path / "tokens", tmp_path / "tokens", text, tmp_path / "out", **sizes)


def test_each_student_is_compared_with_a_control_that_has_its_loss(study, monkeypatch):
    one_task = partial(score_needles, tasks=["single_2"])  # for speed
    monkeypatch.setattr("memlayers.retrofit.report.score_needles", one_task)
    report = run.run_study(study, workers=0)
    assert list(report["scores"]) == run.MODELS
    runs = report["runs"]
    losses = {name: (one["next_token"], one["phase_a"]) for name, one in runs.items() if one}
    pairs = [(pair["model"], pair["baseline"]) for pair in report["comparisons"]]
    matched = {model for model, baseline in pairs if losses[model] == losses.get(baseline)}
    assert matched == set(run.STUDENTS)
    configs = {name: MemoryConfig.from_pretrained(study.out / name) for name in run.STUDENTS}
    learned = [name for name, one in configs.items() if one.layer_config("bayesian").learned_carry]
    assert learned == ["exact-learned"]


def test_a_layer_out_of_range_is_refused_before_the_teacher_trains(study):
    with pytest.raises(ValueError, match="layer 2 is out of range"):
        run.run_study(replace(study, layers=(2,)), workers=0)
    assert not study.out.exists()


@pytest.mark.parametrize(("scores", "kept"), [([0, 40, 70, 90], 6), ([0, 5, 15, 10], 6)])
def test_the_teacher_is_the_last_that_was_near_the_aim(study, monkeypatch, scores, kept):
    scores = iter(scores)
    monkeypatch.setattr(teacher, "score_needles", lambda *_, **__: [])
    monkeypatch.setattr(teacher, "summarise", lambda _: [{"task": "mean", "score": next(scores)}])
    _, figures = teacher.train_teacher(replace(study, teacher_steps=8))
    assert figures["kept"]["step"] == kept


def test_the_share_of_needle_text_follows_the_score():
    shares = [teacher.next_share(1 / 8, score, progress=0.8) for score in (10, 50, 70)]
    assert shares == [1 / 4, 1 / 8, 1 / 16]
    assert teacher.next_share(1 / 8, 0, progress=0.1) == 1 / 8
