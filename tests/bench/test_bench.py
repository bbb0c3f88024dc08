import json
import math
import signal
import time
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from memlayers import ops
from memlayers.bench import cases, measure, peers, run, worker
from memlayers.bench.cases import DECODING, FORWARD, OURS, TRAINING, ModelCase, OpCase, Shape
from memlayers.bench.plot import plot
from memlayers.bench.report import Report
from memlayers.cli import app
from memlayers.layers.routing import Router

CPU = torch.device("cpu")
STEPS = worker.Steps(CPU, torch.float32)
SMALL = OpCase("delta", "scalar", Shape(2, 70, 2, 8, 12))
MACHINE = {"device": "A GPU", "dtype": "bfloat16", "bytes_per_second": 1e9, "flops": 1e12}


def job(case=SMALL, implementation=OURS, pass_=TRAINING):
    return worker.Job("ops", case, implementation, pass_)


def invoke(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_the_command_checks_times_and_draws(tmp_path):
    options = ["--rule", "delta", "--shape", "2,70,2,8", "--device", "cpu", "--workers", 1]
    result = invoke(*options, "--out", tmp_path, "--json")
    rows = json.loads(result.stdout)["rows"]
    assert result.exit_code == 0
    assert rows == json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [row["implementation"] for row in rows] == [OURS] * 2 + ["transformers"] * 2
    assert all(row["correct"] and row["extra_mib"] > 0 for row in rows)
    assert rows[3]["ours_over_peer"] == pytest.approx(rows[1]["wall_ms"] / rows[3]["wall_ms"])
    assert "delta scalar 2x70x2x8" in (tmp_path / "bench.md").read_text()
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["layer"], "Did you mean 'layers'"),
        (["--shape", "2,0,3,4"], "B,T,H,D"),
        (["--rule", "Delta"], "Did you mean 'delta'"),
        (["--dynamics", "rotation", "--shape", "1,8,1,7"], "even D"),
        (["--only", "nothing"], "matches no row"),
    ],
)
def test_bad_input_names_the_cause(arguments, cause):
    result = invoke(*arguments)
    assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("name", cases.SUITES)
def test_rows_have_names_of_their_own_and_whole_packs(name, gpu):
    suite = cases.suite(name, gpu)
    assert len({case.name for case in suite}) == len(suite) > 0
    assert all(sum(case.pack) == case.length for case in suite if getattr(case, "pack", None))


@pytest.mark.parametrize(
    "timed",
    [
        job(OpCase("bayesian", "rotation", Shape(1, 40, 2, 8, 8), pack=(1, 39))),
        job(OpCase("additive", "diagonal", SMALL.shape), pass_=FORWARD),
        job(ModelCase("layer", "mom", "tiny", 2, 20, skewed=True)),
        job(ModelCase("model", "mom_hybrid", "tiny", 2, 20)),
        job(ModelCase("decode", "bayesian", "tiny", 2, 20, new_tokens=2), pass_=DECODING),
    ],
    ids=lambda timed: timed.case.name,
)
def test_each_kind_of_work_passes_its_check(timed):
    assert STEPS.warm_up(timed)["correct"]
    assert STEPS.time_wall(timed)["least_flops"] > 0


def test_a_flipped_route_does_not_fail_a_models_check(monkeypatch):
    route = Router.forward
    monkeypatch.setattr(Router, "forward", lambda r, x, fused: route(r, torch.randn_like(x)))
    assert STEPS.warm_up(job(ModelCase("model", "mom", "tiny", 2, 21)))["correct"]


@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_a_wrong_gradient_fails_the_check(monkeypatch, factor):
    def wrong(q, backend="auto", right=ops.delta, **rest):
        q = q.clone()
        if backend == "auto":
            q.register_hook(lambda gradient: factor * gradient)
        return right(q, backend=backend, **rest)

    monkeypatch.setattr(ops, "delta", wrong)
    assert STEPS.warm_up(job())["correct"] is False


@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN])
def test_a_failure_or_the_time_limit_ends_one_job(handler, request):
    before = signal.signal(signal.SIGINT, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def refuse(_):
        raise ValueError("D is\ntoo large")

    def compile_for_ever(_):
        for _ in range(3000):
            time.sleep(0.01)

    asked = worker.Request("", job())
    assert worker.answer(refuse, asked) == {"failure": "ValueError: D is too large"}
    for deadline in (0, time.time() + 0.05):
        late = worker.answer(compile_for_ever, asked._replace(deadline=deadline))
        assert late == {"failure": worker.OUT_OF_TIME}


def test_a_crashed_worker_is_a_failure_of_its_jobs(tmp_path):
    crashed = run.Worker({0: job()}, STEPS, tmp_path / "log")
    crashed.stop()
    assert "crashed" in crashed.ask(worker.Request("warm_up", job()))["failure"]


def test_lengths_share_a_worker_and_head_sizes_do_not(monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda package: package == "fla")
    shapes = [cases.A, cases.B, cases.A._replace(batch=3, length=77)]
    jobs = run.list_jobs({"ops": [replace(SMALL, shape=shape) for shape in shapes]}, True, True)
    shares = [list(share) for share in run.share_out(jobs, 32, True)]
    assert shares == [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5], [6, 7]]
    assert len(run.share_out(jobs, 3, True)) == 3


def test_ratios_use_gpu_time_and_notes_say_what_went_wrong(tmp_path):
    report = Report([job(), job(implementation="fla"), job(SMALL, "flashqla")], MACHINE, tmp_path)
    timed = {"correct": True, "wall_ms": 9.0, "extra_mib": 1.0}
    report.update(0, timed | {"gpu_ms": 2.0, "least_bytes": 5e5, "least_flops": 1e6})
    report.update(1, timed | {"gpu_ms": 8.0, "refusal_lifted": True})
    report.update(2, {"failure": "ImportError: no TileLang"})
    assert [row["over_floor"] for row in report.rows] == [4, 16, None]
    assert [row["ours_over_peer"] for row in report.rows] == [None, 0.25, None]
    assert all(note in report.table() for note in ("lifted", "no TileLang"))
    assert not report.faults
    assert [bar.get_width() for bar in plot(report.rows, "").axes[0].patches] == [2, 8]


def test_extra_memory_is_the_peak():
    def call():
        for _ in range(3):
            torch.empty(measure.MIB, dtype=torch.uint8)

    assert measure.extra_bytes(call, CPU) == measure.MIB
