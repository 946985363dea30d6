"""ONNX Runtime. Its CUDA path has never run on a GPU."""

from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np
import onnx.parser

from toolkit.errors import ToolkitError, UnavailableError, first_line, require
from toolkit.runtimes import Batch, Runtime
from toolkit.runtimes.plan import Piece
from toolkit.runtimes.schedule import Schedule, Step, thread_count
from toolkit.spec import GROUPS, INPUT, Precision, Shape, Spec

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
EXTRAS = {"cpu": "cpu", "cuda": "gpu"}


def check(device: str) -> str:
    ort = require("onnxruntime", EXTRAS[device])
    if PROVIDERS[device] not in ort.get_available_providers():
        raise UnavailableError(
            'This onnxruntime has no CUDA provider.\nUninstall it, then: pip install ".[gpu]"'
        )
    if device == "cuda":
        # The provider is listed with or without a GPU; only a session tells.
        _session(_tiny_graph(), device)
    return str(ort.__version__)


def precisions(device: str) -> set[Precision]:
    return {"int8"} if device == "cpu" else {"fp16"}


def start(program: bytes, spec: Spec, shape: Shape, device: str, lanes: int = 1) -> Runtime:
    if GROUPS in spec.rewrites and device == "cpu":
        pool = ThreadPoolExecutor(thread_count())
        return Schedule(program, partial(_compile_piece, pool), lanes)
    return WholeGraph(program, device, 0 if lanes == 1 else thread_count() // lanes)


class WholeGraph:
    """A graph on ONNX Runtime's own threads: so many, or with 0 as many as it likes."""

    def __init__(self, graph: bytes, device: str, threads: int) -> None:
        self._session = _session(graph, device, threads)

    def run(self, batch: Batch) -> Batch:
        try:
            return np.asarray(self._session.run(None, {INPUT: batch})[0])
        except Exception as error:  # Its errors share no base class.
            raise ToolkitError(
                f"ONNX Runtime cannot run the graph on {batch.shape}: {first_line(error)}.\n"
                "Export it for that size with --res."
            ) from error


def _compile_piece(pool: ThreadPoolExecutor, piece: Piece, threads: int) -> Step:
    session = _session(piece.graph, "cpu", threads=1)
    bindings = []
    for inputs, outputs in piece.calls:
        bindings.append(binding := session.io_binding())
        for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run() -> None:
        queue = iter(bindings)

        def drain() -> None:
            for binding in queue:
                session.run_with_iobinding(binding)

        helpers = [pool.submit(drain) for _ in range(threads - 1)]
        try:
            drain()
        finally:
            wait(helpers)
        for helper in helpers:
            helper.result()

    return run


def _session(graph: bytes, device: str, threads: int = 0) -> Any:
    ort = require("onnxruntime", EXTRAS[device])
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # What matters is raised.
    provider = (PROVIDERS[device], {"use_tf32": "0"} if device == "cuda" else {})
    try:
        session = ort.InferenceSession(graph, options, [provider], enable_fallback=False)
    except Exception as error:  # As above.
        raise (UnavailableError if device == "cuda" else ToolkitError)(
            f"ONNX Runtime cannot load the graph on {device}: {first_line(error)}.\n"
            "Run `toolkit doctor`, or choose another runtime."
        ) from error
    # Without CUDA it makes a working CPU session instead.
    if session.get_providers()[0] != PROVIDERS[device]:
        raise UnavailableError(
            "ONNX Runtime cannot use CUDA here.\nCheck the driver, CUDA and cuDNN, or use the CPU."
        )
    return session


def _tiny_graph() -> bytes:
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[1] x) => (float[1] y) { y = Abs(x) }'
    return bytes(onnx.parser.parse_model(text).SerializeToString())
