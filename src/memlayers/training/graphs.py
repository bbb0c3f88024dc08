"""Replays a training step as a CUDA graph, since a small model's step is bound by its launches."""

import gc
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map


class CapturedStep:
    """`step`, run plainly on the first inputs of each shape, and as a graph from then on.

    It takes and returns tensors on the device, in any lists, tuples and dicts, and never waits for
    one. Anything else that it reads is fixed at the capture. Each call has its effect exactly once.
    """

    def __init__(self, step: Callable[[Any], Any], device: torch.device) -> None:
        self.step, self.device = step, device
        # cuBLAS's workspaces and autograd's nodes belong to the stream that first needs them, so
        # the plain runs and the captures share one.
        self.stream = torch.cuda.Stream(device)
        # Graphs run one at a time and their outputs are copied at once, so they can share memory.
        self.pool = torch.cuda.graph_pool_handle()
        self.inputs: dict[Hashable, Any] = {}
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def __call__(self, inputs: Any) -> Any:
        tensors, layout = tree_flatten(inputs)
        shapes = str(layout), *((x.shape, x.dtype) for x in tensors)
        if shapes not in self.inputs:
            if not self.inputs:
                gc.collect()  # freeing an earlier trainer's graphs during a capture would break it
            self.inputs[shapes] = tree_map(Tensor.clone, inputs)
            return self._run_plainly(self.inputs[shapes])
        for held, new in zip(tree_flatten(self.inputs[shapes])[0], tensors, strict=True):
            held.copy_(new)
        if shapes not in self.graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self.pool, self.stream):  # records, and runs nothing
                self.graphs[shapes] = graph, self.step(self.inputs[shapes])
        graph, outputs = self.graphs[shapes]
        graph.replay()
        return tree_map(Tensor.clone, outputs)

    def _run_plainly(self, inputs: Any) -> Any:
        """Compiles the kernels and makes the optimiser's moments, neither of which a graph can."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            outputs = self.step(inputs)
        current.wait_stream(self.stream)
        return outputs
