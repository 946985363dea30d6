"""PyTorch: eager on a CPU, and in a CUDA graph on a GPU."""

import copy
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from toolkit.errors import ToolkitError, ToolkitWarning, UnavailableError, first_line
from toolkit.gpu.driver import Cuda, collector_paused, gpu
from toolkit.gpu.pipeline import Bound, Pipeline
from toolkit.runtimes import Batch, Runtime, out_of_memory
from toolkit.runtimes.threads import thread_limit
from toolkit.spec import Precision, Shape, Spec


def check(device: str) -> str:
    if device == "cpu":
        return str(torch.__version__)
    if not torch.cuda.is_available():
        raise UnavailableError(
            f"torch {torch.__version__} sees no CUDA GPU.\n"
            "Use --device cpu, or install NVIDIA's driver and a CUDA build of torch."
        )
    return f"{torch.__version__} on {gpu().name}"


def precisions(device: str) -> set[Precision]:
    return set() if device == "cpu" else {"fp16"}


def start(program: nn.Module, spec: Spec, shape: Shape, device: str, workers: int = 1) -> Runtime:
    return Eager(program) if device == "cpu" else on_gpu(program, shape, graphed=True)


class Eager:
    """A module on the CPU."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._threads = module, thread_limit()

    def run(self, batch: Batch) -> Batch:
        before = torch.get_num_threads()
        try:
            if self._threads:
                torch.set_num_threads(self._threads)
            with _running("cpu", batch.shape):
                result: Batch = self._module(torch.tensor(batch)).numpy()
        finally:
            if self._threads:
                torch.set_num_threads(before)
        return result


def on_gpu(module: nn.Module, shape: Shape, *, graphed: bool, compiled: bool = False) -> Pipeline:
    """Run a copy of `module`: with `graphed` in a CUDA graph, with `compiled` by torch.compile."""
    cuda = Cuda()
    # The compiler of torch 2.11 reads an older switch for TF32, which fails once ours is set.
    running = partial(_running, "cuda", shape, without_tf32=not compiled)

    def bind() -> Bound:
        device, stream = _device_and_stream(cuda)
        with running(), torch.cuda.stream(stream):
            placed = copy.deepcopy(module).to(device)
            model = torch.compile(placed, mode="max-autotune") if compiled else placed
            source = torch.zeros(shape, dtype=torch.float32, device=device)
            target = torch.empty_like(source)

        def step() -> None:
            with running(), torch.cuda.stream(stream):
                target.copy_(model(source))

        step()  # Kernels are compiled and chosen here, which a graph cannot record.
        launch = _captured(step, stream) if graphed else step
        return Bound(source.data_ptr(), target.data_ptr(), stream.cuda_stream, launch)

    return Pipeline(cuda, shape, bind)


def _device_and_stream(cuda: Cuda) -> tuple[torch.device, torch.cuda.Stream]:
    """A stream of torch's own, since its allocator remembers streams for good."""
    device = torch.device("cuda", cuda.ordinal)
    return device, torch.cuda.Stream(device)


def _captured(step: Callable[[], None], stream: torch.cuda.Stream) -> Callable[[], None]:
    """`step` as a CUDA graph, unless it reads the GPU's results on the host."""
    if _synchronises(step):
        note = "The model waits for the GPU part-way, so it runs without a CUDA graph, more slowly."
        warnings.warn(note, ToolkitWarning, stacklevel=2)
        return step
    try:
        graph = capture(step, stream)
    except UnavailableError:
        raise
    except (ToolkitError, RuntimeError) as error:
        raise ToolkitError(
            f"The model runs, but cannot be recorded as a CUDA graph: {first_line(error)}.\n"
            "Its forward must not wait for the GPU or copy from the host. Change that, or use "
            "another --runtime."
        ) from error

    def replay(keeps_tensors_alive: object = step) -> None:
        with torch.cuda.stream(stream):
            graph.replay()

    return replay


def capture(step: Callable[[], None], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """Record `step`, which has run before, and leave the caller's state as it was."""
    with torch.inference_mode(False), collector_paused():
        graph = torch.cuda.CUDAGraph()
        # The outer stream is restored even after a failed capture, which the inner one is not.
        with torch.cuda.stream(stream):  # noqa: SIM117
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                step()
    return graph


def _synchronises(step: Callable[[], None]) -> bool:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in seen)


@contextmanager
def _running(device: str, shape: tuple[int, ...], *, without_tf32: bool = True) -> Iterator[None]:
    try:
        # A tensor that is made in inference mode cannot be written to outside it. A capture makes
        # such tensors for torch's random generator, which the caller's own captures write to.
        with (
            torch.inference_mode(device == "cpu"),
            torch.no_grad(),
            true_fp32(device) if without_tf32 else nullcontext(),
        ):
            yield
    except ToolkitError:
        raise
    except Exception as error:  # The user's own code may raise anything.
        if re.search("out of memory|ALLOC_FAILED|can't allocate memory", str(error)):
            raise out_of_memory(shape) from error
        raise ToolkitError(
            f"The model fails on a batch of {shape}: {first_line(error)}.\n"
            "It must map (N, C, H, W) to the same shape. Give --multiple N if its sides must be "
            "multiples of a number, and --channels N if C is not 1."
        ) from error


@contextmanager
def true_fp32(device: str) -> Iterator[None]:
    """Turn off the caller's autocast and reduced products, and TF32, which is on by default."""
    backends: Any = torch.backends
    switches = {
        "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv),
        "cuda": (backends.cuda.matmul, backends.cudnn.conv),
    }[device]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device, enabled=False):
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
