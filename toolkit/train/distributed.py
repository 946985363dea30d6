"""The processes of one run: one, or those that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from toolkit import runtimes
from toolkit.errors import UnavailableError


@dataclass(frozen=True)
class ProcessGroup:
    rank: int
    world: int
    device: torch.device

    def wrap(self, network: nn.Module) -> nn.Module:
        if self.world == 1:
            return network
        return nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)

    def mean(self, value: Tensor) -> float:
        value = value.detach().clone()
        if self.world > 1:
            distributed.all_reduce(value)
        return value.item() / self.world

    def broadcast(self, value: Any) -> Any:
        """Machines need not share a disk."""
        values = [value]
        if self.world > 1:
            distributed.broadcast_object_list(values)
        return values[0]


@contextmanager
def join(device: str | None) -> Iterator[ProcessGroup]:
    runtimes.check_device(device)
    rank, world, local = (
        int(os.environ.get(name, default))
        for name, default in (("RANK", 0), ("WORLD_SIZE", 1), ("LOCAL_RANK", 0))
    )
    place = torch.device("cpu")
    if device == "cuda":
        if local >= torch.cuda.device_count():
            raise UnavailableError(
                f"PyTorch finds no GPU {local}.\nInstall its CUDA build, or drop --device."
            )
        place = torch.device("cuda", local)
        torch.cuda.set_device(place)
    if world > 1:
        distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        yield ProcessGroup(rank, world, place)
    finally:
        if world > 1:
            distributed.destroy_process_group()
