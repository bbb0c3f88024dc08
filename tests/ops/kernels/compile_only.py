"""Compile what some calls would launch on a given GPU, without one, and report it as JSON.

Run as a script, since a process that has Triton's interpreter on cannot compile.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from memlayers import ops
from memlayers.ops import dispatch
from memlayers.ops.kernels import launch, tiling


def pretend(capability, shared_memory):
    """Turn every launch into a compilation for that GPU. Returns the kernels, by their hashes."""

    class Driver:
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", capability, 32))

    compiled, run = {}, JITFunction.run

    def compile_instead(function, *args, warmup, **options):
        kernel = run(function, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel
        return kernel

    triton.runtime.driver.set_active(Driver())
    JITFunction.run = compile_instead
    launch._starter = lambda *_: lambda *_: None
    tiling.gpu_of = lambda _: tiling.Gpu(132, shared_memory, hopper=capability == 90)
    dispatch._triton_obstacle = lambda *_: None
    return compiled


def overwritten_in_use(kernel):
    """Pipelined buffers with too few stages, refilled while a product may still be reading them."""
    stages, source, in_use, found = kernel.metadata.num_stages, {}, set(), set()
    for line in kernel.asm["ttgir"].splitlines():
        names = re.findall(r"%[\w.]+", line)
        if depth := re.search(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", line):
            source[names[0]] = names[0] if int(depth[1]) < stages else None
        elif "ttg.memdesc_" in line:
            source[names[0]] = source.get(names[1])
        elif "ttng.warp_group_dot " in line:
            in_use.update(source.get(name) for name in names[1:3])
        elif "pendings = 0" in line:
            in_use.clear()
        elif "async_copy_global_to_local" in line and source.get(names[2]) in in_use - {None}:
            found.add(f"{kernel.name}: {source[names[2]]}")
    return sorted(found)


def forward_and_backward(rule, dynamics, dim, dtype, batch, length):
    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(batch, length, 2, *shape, dtype=dtype, requires_grad=True)

    q, k, v = (zeros(dim, dtype=getattr(torch, dtype)) for _ in range(3))
    numbers = [zeros() for _ in range({"additive": 0, "delta": 1, "bayesian": 2}[rule])]
    log_decay = zeros(dim) if dynamics == "diagonal" else zeros()
    angle = zeros(dim // 2) if dynamics == "rotation" else None
    y, _ = getattr(ops, rule)(q, k, v, *numbers, log_decay=log_decay, angle=angle, backend="triton")
    y.backward(torch.zeros_like(y))


if __name__ == "__main__":
    capability, shared_memory, call = json.loads(sys.argv[1])
    compiled = pretend(capability, shared_memory)
    forward_and_backward(*call, batch=2, length=100)
    first = len(compiled)
    for batch, length in [(1, 1), (16, 64), (1, 4096), (3, 2001)]:
        forward_and_backward(*call, batch, length)
    shared = [(kernel.name, kernel.metadata.shared) for kernel in compiled.values()]
    races = [name for kernel in compiled.values() for name in overwritten_in_use(kernel)]
    print(json.dumps({"shared": shared, "races": races, "compiled_later": len(compiled) - first}))
