"""The kernels compile for each kind of GPU, within its shared memory, and once for all sizes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

HOPPER, SMALLEST = (90, 227 * 1024), (86, 99 * 1024)


@pytest.mark.parametrize(
    ("gpu", "call"),
    [
        (HOPPER, ("bayesian", "scalar", 128, "bfloat16")),
        (HOPPER, ("bayesian", "rotation", 256, "bfloat16")),
        (HOPPER, ("additive", "scalar", 64, "bfloat16")),
        (HOPPER, ("delta", "scalar", 192, "bfloat16")),  # within 1 KB of the limit
        (HOPPER, ("delta", "diagonal", 192, "bfloat16")),
        (SMALLEST, ("bayesian", "diagonal", 64, "bfloat16")),
        (SMALLEST, ("additive", "scalar", 64, "float32")),
        # These are slow, so they go with the GPU tests that follow every change of a kernel.
        pytest.param(SMALLEST, ("additive", "scalar", 96, "float32"), marks=pytest.mark.gpu),
        pytest.param(SMALLEST, ("bayesian", "diagonal", 256, "bfloat16"), marks=pytest.mark.gpu),
        pytest.param(SMALLEST, ("delta", "scalar", 256, "float16"), marks=pytest.mark.gpu),
    ],
    ids=lambda values: "-".join(map(str, values)),
)
def test_compiles_within_shared_memory_and_only_once(gpu, call):
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [
        sys.executable,
        Path(__file__).with_name("compile_only.py"),
        json.dumps([*gpu, call]),
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["shared"]
    assert [kernel for kernel in report["shared"] if kernel[1] > gpu[1]] == []
    assert report["races"] == []  # see `products.add_products`
    assert report["compiled_later"] == 0
