"""TensorRT engines, in a CUDA graph. This has never run on a GPU."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

from toolkit import cache
from toolkit.errors import ToolkitError
from toolkit.gpu.driver import Cuda, gpu
from toolkit.gpu.pipeline import Bound, Pipeline
from toolkit.runtimes import Runtime, nvidia
from toolkit.spec import INPUT, OUTPUT, Engine, Precision, Shape, Spec


def check(device: str) -> str:
    trt = nvidia.library()
    nvidia.check_supports(trt, here := gpu())
    return f"{trt.__name__} {trt.__version__} on {here.name}"


def precisions(device: str) -> set[Precision]:
    ampere_or_later = float(gpu().capability) >= 8
    return {"fp16", "bf16", "int8"} if ampere_or_later else {"fp16", "int8"}


def check_engine(engine: Engine, name: str, rebuild: Callable[[], str]) -> None:
    """Refuse a plan that was made for another TensorRT or another kind of GPU."""
    installed = nvidia.library(engine.library).__version__
    if installed != engine.version:
        raise ToolkitError(
            f"{name} was built with {engine.library} {engine.version}, but {installed} is "
            f"installed.\n{rebuild()}"
        )
    here = gpu()
    if engine.capability not in (None, here.capability):
        raise ToolkitError(
            f"{name} was built for compute capability {engine.capability} ({engine.gpu}), but "
            f"this GPU has {here.capability} ({here.name}).\n{rebuild()}"
        )


def start(program: bytes, spec: Spec, shape: Shape, device: str, workers: int = 1) -> Runtime:
    cuda = Cuda()
    library = spec.engine.library if spec.engine else None
    return Pipeline(cuda, shape, lambda: _Context(cuda, program, library).bind(shape))


class _Context:
    """A loaded plan at one shape: a captured graph would not survive a change of shape."""

    def __init__(self, cuda: Cuda, plan: bytes, library: str | None) -> None:
        self._cuda, self._plan = cuda, plan
        self._trt = trt = nvidia.library(library)
        # Released in this order: each may use the next until its end.
        self._context: Any = None
        self._config: Any = None
        self._kernels: Any = None
        self._engine = trt.Runtime(nvidia.logger(trt)).deserialize_cuda_engine(plan)
        self._require(self._engine is not None, "load the engine")
        self._stream = cuda.stream()

    def bind(self, shape: Shape) -> Bound:
        count = math.prod(shape)
        source, target = self._cuda.memory(4 * count), self._cuda.memory(4 * count)
        self._cuda.call("cuMemsetD32Async", source, 0, count, self._stream)
        start = self._start_rtx if self._trt.__name__ == "tensorrt_rtx" else self._start
        return Bound(source, target, self._stream, start(shape, source, target))

    def _start(self, shape: Shape, source: int, target: int) -> Callable[[], None]:
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._create(strategy, shape, source, target)
        return self._cuda.captured(self._enqueue, self._stream)

    def _start_rtx(self, shape: Shape, source: int, target: int) -> Callable[[], None]:
        """TensorRT-RTX compiles on first use, and knows when its kernels are ready to capture."""
        trt = self._trt
        self._config = config = self._engine.create_runtime_config()
        self._require(config is not None, "create a runtime configuration")
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config.set_execution_context_allocation_strategy(strategy)
        config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        # Otherwise the kernels that were verified would later be swapped for others.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager
        self._kernels = kernels = config.create_runtime_cache()
        self._require(kernels is not None, "create a runtime cache")
        name = cache.key(hashlib.sha256(self._plan).digest(), trt.__version__, gpu().name, shape)
        stored = cache.get(name)
        # It refuses what another GPU or driver compiled.
        warm = stored is not None and kernels.deserialize(stored)
        self._require(config.set_runtime_cache(kernels), "use its runtime cache")
        self._create(config, shape, source, target)
        self._enqueue()
        self._cuda.call("cuStreamSynchronize", self._stream)
        if not warm and (compiled := kernels.serialize()) is not None:
            cache.put(name, bytes(compiled))
        return self._enqueue

    def _create(self, settings: Any, shape: Shape, source: int, target: int) -> None:
        self._context = context = self._engine.create_execution_context(settings)
        self._require(context is not None, "create an execution context")
        self._require(context.set_input_shape(INPUT, shape), f"take {shape}")
        self._require(context.set_tensor_address(INPUT, source), "bind the input")
        self._require(context.set_tensor_address(OUTPUT, target), "bind the output")
        # A larger output would be written past the end of its buffer.
        made = tuple(context.get_tensor_shape(OUTPUT))
        self._require(made == shape, f"keep the shape {shape}, and gives {made}")
        # Left to itself, TensorRT takes the memory that the profile's largest shape needs.
        if size := context.update_device_memory_size_for_shapes():
            context.set_device_memory(self._cuda.memory(size), size)

    def _enqueue(self) -> None:
        self._require(self._context.execute_async_v3(self._stream), "run the engine")

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise ToolkitError(
                f"TensorRT could not {action}: {nvidia.last_error(self._trt)}\n"
                "Check the GPU's free memory, or rebuild the engine on this machine."
            )
