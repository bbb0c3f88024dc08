"""`memlayers bench`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from memlayers.cli.output import JsonOption, print_figures, stderr, stdout

Names = list[str] | None


def bench(
    suites: Annotated[
        Names,
        Argument(
            help="ops (default), untuned, lengths, layers, models, batches, decode or history."
        ),
    ] = None,
    rule: Annotated[Names, Option(help="Your own op: additive, delta or bayesian.")] = None,
    dynamics: Annotated[Names, Option(help="identity, scalar, diagonal or rotation.")] = None,
    shape: Annotated[Names, Option(help="B,T,H,D or B,T,H,D,m.")] = None,
    only: Annotated[Names, Option(help="Keep the rows whose name has all these words.")] = None,
    peers: Annotated[bool, Option(help="Also time the peers that are installed.")] = True,
    device: Annotated[str | None, Option(help="cuda (if there is one) or cpu.")] = None,
    dtype: Annotated[str | None, Option(help="bfloat16 on a GPU, float32 on a CPU.")] = None,
    time_limit: Annotated[
        float | None, Option(min=0, help="Seconds after which warming up ends and timing starts.")
    ] = None,
    workers: Annotated[int | None, Option(min=1, help="The most processes to start.")] = None,
    out: Annotated[Path, Option(help="Where to leave the results.")] = Path("runs/bench"),
    as_json: JsonOption = False,
) -> None:
    """Check and time ops, layers, models and decoding, beside the peers that are installed."""
    import torch

    from memlayers.bench import cases
    from memlayers.bench.run import list_jobs, run_bench
    from memlayers.names import check_choice

    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    check_choice("device", device := device or devices[0], devices)
    gpu = device == "cuda"
    dtype = dtype or ("bfloat16" if gpu else "float32")
    check_choice("dtype", dtype, ("bfloat16", "float16", "float32"))

    is_custom = rule or dynamics or shape
    chosen = {name: cases.suite(name, gpu) for name in suites or ([] if is_custom else ["ops"])}
    if is_custom:
        shapes = [cases.Shape.parse(text) for text in shape or []]
        chosen["custom"] = cases.custom(rule or [], dynamics or [], shapes, gpu)
    jobs = list_jobs(chosen, gpu, peers)
    names = dict.fromkeys(job.case.name for job in jobs)
    if only:
        wanted = [set(words.lower().split()) for words in only]
        jobs = [job for job in jobs if any(w <= set(job.case.name.split()) for w in wanted)]
    if not jobs:
        raise ValueError(f"--only matches no row. The rows are: {'; '.join(names)}")

    limit = math.inf if time_limit is None else time_limit
    report = run_bench(jobs, out, torch.device(device), getattr(torch, dtype), limit, workers)
    if as_json:
        print_figures(report.record(), as_json)
    else:
        stdout.print(report.table(), soft_wrap=True)
    stderr.print(f"Wrote bench.md, bench.json and bench.png in {out}", soft_wrap=True)
    if report.faults:
        stderr.print(f"error: {len(report.faults)} of our calls did not run, or were wrong")
        raise Exit(1)
