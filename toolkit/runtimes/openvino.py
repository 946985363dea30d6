"""OpenVINO on the CPU."""

import hashlib
import io
from typing import Any

import numpy as np
import openvino as ov

from toolkit import cache
from toolkit.errors import ToolkitError
from toolkit.runtimes import Batch, Runtime
from toolkit.runtimes.plan import Piece
from toolkit.runtimes.schedule import Schedule, Step
from toolkit.spec import GROUPS, INPUT, Shape, Spec

_core = ov.Core()


def check(device: str) -> str:
    processor = _core.get_property("CPU", "FULL_DEVICE_NAME").strip()
    return f"{ov.__version__.split('-')[0]} on {processor}"


def has_bf16() -> bool:
    return "BF16" in _core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def start(program: bytes, spec: Spec, shape: Shape, device: str) -> Runtime:
    if GROUPS in spec.rewrites:
        return Schedule(program, _compile_piece)
    return WholeGraph(program, shape)


class WholeGraph:
    """A graph on OpenVINO's own threads."""

    def __init__(self, graph: bytes, shape: Shape, precision: str = "f32") -> None:
        compiled = _compile(graph, {INPUT: shape}, {"PERFORMANCE_HINT": "LATENCY"}, precision)
        self._request = compiled.create_infer_request()

    def run(self, batch: Batch) -> Batch:
        return np.asarray(self._request.infer(batch)[0])


def _compile_piece(piece: Piece, threads: int) -> Step:
    inputs, _ = piece.calls[0]
    # Were a table's length fixed, every stream and request would allocate a table of its own.
    shapes = {name: (-1, *inputs[name].shape[1:]) for name in piece.tables}
    config = {"NUM_STREAMS": threads, "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    compiled = _compile(piece.graph, shapes, config)
    requests = []
    for inputs, outputs in piece.calls:
        requests.append(request := compiled.create_infer_request())
        for name, array in (inputs | outputs).items():
            request.set_tensor(name, ov.Tensor(array, shared_memory=True))

    def run() -> None:
        try:
            for request in requests:
                request.start_async()
        finally:
            _wait(requests)

    return run


def _wait(requests: list[Any]) -> None:
    failure = None
    # The last one first, so that this thread wakes once.
    for request in reversed(requests):
        try:
            request.wait()
        except BaseException as error:  # An interrupt too: the others still write to our buffers.
            failure = error
    if failure is not None:
        raise failure


def _compile(
    graph: bytes, shapes: dict[str, tuple[int, ...]], config: dict[str, Any], precision: str = "f32"
) -> Any:
    # Unless told, OpenVINO chooses bf16 on a CPU that has it.
    config = config | {"INFERENCE_PRECISION_HINT": precision}
    processor = [
        _core.get_property("CPU", p) for p in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    ]
    name = cache.key(hashlib.sha256(graph).digest(), shapes, config, ov.__version__, processor)
    if (blob := cache.get(name)) is not None:
        return _core.import_model(io.BytesIO(blob), "CPU", config)
    try:
        model = _core.read_model(graph)
        if shapes:
            model.reshape({name: ov.PartialShape(list(shape)) for name, shape in shapes.items()})
        compiled = _core.compile_model(model, "CPU", config)
    except RuntimeError as error:
        # The cause comes last, after the places in OpenVINO that passed it on.
        cause = str(error).strip().splitlines()[-1].rstrip(".:")
        raise ToolkitError(
            f"OpenVINO cannot load the graph: {cause}.\n"
            "Export at a fixed size with --res, or use --runtime onnxruntime or torch."
        ) from error
    cache.put(name, compiled.export_model().getvalue())
    return compiled
