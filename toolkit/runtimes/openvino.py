"""OpenVINO on the CPU."""

import ctypes
import gc
import hashlib
import io
import os
import threading
from typing import Any
from weakref import WeakSet

import numpy as np
import openvino as ov

from toolkit import cache
from toolkit.errors import ToolkitError
from toolkit.runtimes import Batch, Runtime
from toolkit.runtimes.threads import thread_count, thread_limit
from toolkit.spec import GROUPS, HALVES, INPUT, Precision, Shape, Spec

# Its bindings set NumPy up on first use, and deadlock if two threads do that at once.
_ = ov.Tensor(np.zeros(1, np.float32)).data


class _Process:
    """OpenVINO's threads do not survive a fork, and a child would wait for them for ever."""

    def __init__(self) -> None:
        self.runtimes: WeakSet[Runtime] = WeakSet()
        self._lock, self._spoilt = threading.Lock(), False
        self._core: Any = None

    def core(self) -> Any:
        self.check()
        with self._lock:
            self._core = self._core or ov.Core()
            return self._core

    def check(self) -> None:
        if self._spoilt:
            raise ToolkitError(
                "This process was forked while a denoiser was open, and OpenVINO cannot run in it."
                '\nClose the denoiser before the fork, or start processes with "spawn".'
            )

    def before_fork(self) -> None:
        """The threads end with the last user of the core."""
        if self.runtimes:
            gc.collect()  # Tracing leaves cycles, which can hold one that is out of use.
        if not self.runtimes:
            self._core = None

    def in_child(self) -> None:
        self._lock, self._spoilt = threading.Lock(), self._spoilt or bool(self.runtimes)
        # To free them, it would wait for the threads too.
        for kept in (self._core, *self.runtimes) if self._spoilt else ():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_process.before_fork, after_in_child=_process.in_child)


def check(device: str) -> str:
    processor = _process.core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    return f"{ov.__version__.split('-')[0]} on {processor}"


def precisions(device: str) -> set[Precision]:
    capabilities = _process.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {p for p in (*HALVES, "int8") if p.upper() in capabilities}


def start(program: bytes, spec: Spec, shape: Shape, device: str, workers: int = 1) -> Runtime:
    # Stored files may pass int8 from Loop to Loop, which OpenVINO's int8 kernels get wrong.
    rounds_only = GROUPS in spec.rewrites and spec.network != "ctformer"
    runtime = WholeGraph(program, shape, workers=workers, int8_kernels=not rounds_only)
    _process.runtimes.add(runtime)
    return runtime


class WholeGraph:
    """A graph on OpenVINO's own threads."""

    def __init__(
        self,
        graph: bytes,
        shape: Shape,
        precision: str = "dynamic",
        workers: int = 1,
        *,
        int8_kernels: bool = True,
    ) -> None:
        config: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        if not int8_kernels:
            config["LP_TRANSFORMS_MODE"] = "NO"
        if workers > 1 or thread_limit():
            config |= _unpinned(thread_count() // workers)
        compiled = _compile(graph, {INPUT: shape}, config, precision)
        self._request = compiled.create_infer_request()

    def run(self, batch: Batch) -> Batch:
        _process.check()
        return np.asarray(self._request.infer(batch)[0])


def _unpinned(threads: int) -> dict[str, Any]:
    return {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}


def _compile(
    graph: bytes,
    shapes: dict[str, tuple[int, ...]],
    config: dict[str, Any],
    precision: str = "dynamic",
) -> Any:
    # "dynamic" keeps the graph's types. Unless told, OpenVINO chooses bf16 on a CPU that has it.
    config = config | {"INFERENCE_PRECISION_HINT": precision}
    processor = [
        _process.core().get_property("CPU", p)
        for p in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    ]
    name = cache.key(hashlib.sha256(graph).digest(), shapes, config, ov.__version__, processor)
    if (blob := cache.get(name)) is not None:
        return _process.core().import_model(io.BytesIO(blob), "CPU", config)
    try:
        model = _process.core().read_model(graph)
        if shapes:
            model.reshape({name: ov.PartialShape(list(shape)) for name, shape in shapes.items()})
        compiled = _process.core().compile_model(model, "CPU", config)
    except RuntimeError as error:
        # The cause comes last, after the places in OpenVINO that passed it on.
        cause = str(error).strip().splitlines()[-1].rstrip(".:")
        raise ToolkitError(
            f"OpenVINO cannot load the graph: {cause}.\n"
            "Export at a fixed size with --res, or use --runtime onnxruntime or torch."
        ) from error
    cache.put(name, compiled.export_model().getvalue())
    return compiled
