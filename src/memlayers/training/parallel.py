"""Finds the device and the other processes, and spreads a model over them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import parse_flag_from_env, patch_environment
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel


def make_accelerator(**options: Any) -> Accelerator:
    """Joins the processes that `torchrun` or `accelerate launch` started, if there are any."""
    for method in ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if parse_flag_from_env(f"ACCELERATE_USE_{method}"):  # no gradient would be exchanged
            raise ValueError(
                f"accelerate is set to use_{method.lower()}, which memlayers does not support; "
                "launch without it, and set train.parallelism=fsdp to shard the model"
            )
    # The loop applies autocast itself: accelerate's would copy all logits to float32.
    options |= {"cpu": not torch.accelerator.is_available(), "mixed_precision": "no"}
    with patch_environment(accelerate_use_fsdp="false"):  # `distribute` does the sharding
        return Accelerator(**options)


def leave_processes() -> None:
    """Ends the exchange between processes in good order, as NCCL asks before exit."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def distribute(model: nn.Module, accelerator: Accelerator, shard: bool) -> nn.Module:
    """The module to call: `model` on its device, under DDP or FSDP2 with several processes."""
    shard = shard or parse_flag_from_env("ACCELERATE_USE_FSDP")  # `accelerate launch --use_fsdp`
    if not shard or not accelerator.use_distributed:
        return accelerator.prepare_model(model)
    # A block also returns views, of its mixer's input and output, which nothing changes in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPBlock\) returned a view")
    # accelerate ignores its FSDP plugin on CPUs. PyTorch's own call works alike on every device.
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    block_names = getattr(model, "_no_split_modules", None) or ()
    for block in [module for module in model.modules() if type(module).__name__ in block_names]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


@contextmanager
def gradient_exchange(module: nn.Module, enabled: bool) -> Iterator[None]:
    """Lets DDP skip its exchange on all micro-batches but the last.

    FSDP2 always exchanges, since holding back would keep whole gradients on every device.
    """
    if isinstance(module, DistributedDataParallel) and not enabled:
        with module.no_sync():
            yield
    else:
        yield


def reshard(module: nn.Module) -> None:
    """Frees the whole weights that FSDP2 keeps after a forward pass with no backward."""
    if isinstance(module, FSDPModule):
        module.reshard()
