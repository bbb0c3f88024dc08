"""Imports go one way, and nothing heavy loads before it is needed."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import memlayers

SOURCE = Path(__file__).parents[1] / "src"
# A module belongs to the longest name that fits it, and imports only from there and from below.
LEVELS = [
    ["__main__", "retrofit.study.__main__"],
    ["cli"],
    ["experiments", "bench", "retrofit", "inspection"],
    ["evaluation"],
    ["training"],
    ["model", "dropin"],
    ["layers", "tasks"],
    ["ops"],
    ["ops.kernels", "ops.chunked", "ops.reference"],
    ["ops.backend", "ops.matrices", "ops.modes"],
    ["ops.types", *(path.stem for path in SOURCE.glob("memlayers/[!_]*.py"))],
    ["names"],
]
DEPTH = {f"memlayers.{name}": depth for depth, names in enumerate(LEVELS) for name in names}


def part_of(name):
    fits = [part for part in DEPTH if f"{name}.".startswith(f"{part}.")]
    if not fits and name.split(".")[1] in memlayers.__all__:
        return part_of(getattr(memlayers, name.split(".")[1]).__module__)
    assert fits, f"{name} needs a place in LEVELS"
    return max(fits, key=len)


def imported_by(path, package):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_only_go_down():
    upward = []
    for path in set(SOURCE.glob("memlayers/**/*.py")) - {SOURCE / "memlayers/__init__.py"}:
        *package, stem = path.relative_to(SOURCE).with_suffix("").parts
        own = part_of(".".join([*package, stem]))
        for name in imported_by(path, ".".join(package)):
            if name.startswith("memlayers.") and (part := part_of(name)) != own:
                upward += [f"{path} imports {name}"] * (DEPTH[part] <= DEPTH[own])
    assert upward == []


EVERY_HELP = """
import typer
from memlayers.cli import app, main
for command in [[], *([name] for name in typer.main.get_command(app).commands)]:
    sys.argv = ["memlayers", *command, "--help"]
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, command
"""
OPS_AND_LAYERS = """
import torch
before = set(sys.modules)  # some builds of torch load Triton themselves
from memlayers import MemoryLayer, ops
x = torch.ones(1, 3, 1, 2)
ops.delta(x, x, x, 0.1)
MemoryLayer.from_preset("mom_bayesian", hidden_size=2)(x[0]).hidden.sum().backward()
"""


@pytest.mark.parametrize("script", [EVERY_HELP, OPS_AND_LAYERS], ids=["help", "ops and layers"])
def test_nothing_heavy_loads_early(script):
    heavy = "{'torch', 'triton', 'transformers', 'matplotlib'} & set(sys.modules) - before"
    script = f"import sys\nbefore = set()\n{script}\nassert not {heavy}, {heavy}"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=SOURCE, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
