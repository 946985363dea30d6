"""Times each tile size of a kernel on first use, and keeps the fastest in the cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import triton
from torch import Tensor

from toolkit import cache, kernels
from toolkit.kernels.launch import Launch, Tile
from toolkit.runtimes.torch import capture

# One timing takes so many launches in a CUDA graph, since Python is slower than a kernel.
LAUNCHES, TIMINGS = 10, 5

_chosen: dict[object, Tile] = {}


def run(launch: Launch) -> Tensor:
    """Run with the best tile size. The first call for a shape must not be inside a capture."""
    device = launch.output.device
    if device.type != "cuda":
        return launch.run()
    shapes = [(*x.shape, x.dtype) if isinstance(x, Tensor) else x for x in launch.arguments]
    call = repr((launch.kernel.__name__, launch.constants, shapes))
    if (device, call) not in _chosen:
        _chosen[device, call] = choose(launch, call, torch.cuda.get_device_name(device))
    return launch.run(_chosen[device, call])


def choose(launch: Launch, *identity: str) -> Tile:
    """The fastest of the tiles that fit this GPU. `identity` names the call and the GPU."""
    if len(launch.tiles) == 1:
        return launch.tiles[0]
    name = cache.key("tile", kernels.triton_version(), identity)
    if (stored := cache.get(name)) is not None:
        return launch.tiles[int(stored)]
    _compile_all(launch)
    times = {}
    for index, tile in enumerate(launch.tiles):
        try:
            launch.run(tile)
        except triton.OutOfResources:  # Too little shared memory. The first tile always fits.
            continue
        times[index] = _milliseconds(launch, tile)
    best = min(times, key=times.__getitem__, default=0)
    cache.put(name, str(best).encode())
    return launch.tiles[best]


def _compile_all(launch: Launch) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(partial(_compile, launch), launch.tiles))


def _compile(launch: Launch, tile: Tile) -> None:
    with torch.cuda.device(launch.output.device):
        launch.warm_up(tile)


def _milliseconds(launch: Launch, tile: Tile) -> float:
    def repeat() -> None:
        for _ in range(LAUNCHES):
            launch.run(tile)

    graph = capture(repeat, torch.cuda.Stream())
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMINGS + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / LAUNCHES)
