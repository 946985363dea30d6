"""Times each tile size of a kernel on first use, and keeps the fastest in the cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
import triton
from torch import Tensor

from toolkit import cache
from toolkit.kernels.triton import support
from toolkit.kernels.triton.launch import Launch, Tile
from toolkit.runtimes.torch import capture

# One timing takes so many launches in a CUDA graph, since Python is slower than a kernel.
LAUNCHES, TIMINGS = 10, 5
# Of the largest value. Tile sizes differ only in the order of their sums.
TOLERANCES = {torch.float16: 4e-3, torch.float32: 1e-4}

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
    """The fastest tile that fits and agrees with the first. `identity` names the call and GPU."""
    if len(launch.tiles) == 1:
        return launch.tiles[0]
    name = cache.key("tile", support.triton_version(), identity, code=("kernels",))
    if (stored := cache.get(name)) is not None:
        return launch.tiles[int(stored)]
    _compile_all(launch := _on_noise(launch))
    expected, times = launch.run().clone(), {}
    limit = TOLERANCES[expected.dtype] * expected.abs().max()
    for index, tile in enumerate(launch.tiles):
        launch.output.fill_(torch.nan)
        # A model is verified with one tile size, and may be tuned again to another.
        with suppress(triton.OutOfResources):
            if (launch.run(tile) - expected).abs().max() <= limit:
                times[index] = _milliseconds(launch, tile)
    best = min(times, key=times.__getitem__, default=0)
    cache.put(name, str(best).encode())
    return launch.tiles[best]


def _on_noise(launch: Launch) -> Launch:
    """The first image is blank, which would hide a wrong index and can be faster than real ones."""
    source, *others = launch.arguments
    assert isinstance(source, Tensor)
    generator = torch.Generator(source.device).manual_seed(0)
    noise = torch.empty_like(source).normal_(generator=generator)
    return replace(launch, arguments=(noise, *others))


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

    # torch hands out a few streams in turn, so a new one may be in use by another thread.
    stream = torch.cuda.current_stream()
    graph = capture(
        repeat, torch.cuda.Stream() if stream == torch.cuda.default_stream() else stream
    )
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMINGS + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / LAUNCHES)
