"""Time and memory on the GPU itself. This has never run on one."""

from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace

from toolkit.errors import ToolkitError, require
from toolkit.gpu import arrays
from toolkit.gpu.driver import Cuda, bindings, checked
from toolkit.gpu.pipeline import Pipeline
from toolkit.inference.denoiser import Denoiser
from toolkit.runtimes import Batch

BUS_ID_BYTES = 32


class Memory:
    """The whole GPU's memory in use, by NVML. Make this before anything else touches CUDA."""

    def __init__(self) -> None:
        self._nvml = require("pynvml", "cuda")
        driver = bindings("driver")
        checked(driver, "cuInit", 0)
        # NVML numbers the GPUs otherwise, and ignores CUDA_VISIBLE_DEVICES.
        device = checked(driver, "cuDeviceGet", 0)
        bus = checked(driver, "cuDeviceGetPCIBusId", BUS_ID_BYTES, device).partition(b"\0")[0]
        try:
            self._nvml.nvmlInit()
            self._gpu = self._nvml.nvmlDeviceGetHandleByPciBusId(bus.decode())
            idle = self._used_mib()
        except self._nvml.NVMLError as error:
            raise ToolkitError(f"NVML cannot read the GPU's memory: {error}") from error
        Cuda()  # Makes the context.
        self._floor = self._used_mib()
        self.context_mib, self.peak_mib = self._floor - idle, 0.0

    def sample(self) -> None:
        self.peak_mib = max(self.peak_mib, self._used_mib() - self._floor)

    def _used_mib(self) -> float:
        return float(self._nvml.nvmlDeviceGetMemoryInfo(self._gpu).used / 2**20)


def time_on_device(
    runner: Denoiser | Pipeline, batch: Batch, runs: int, while_busy: Callable[[], None]
) -> list[float]:
    """Milliseconds per image between events, from device memory to device memory.

    All runs are queued without waiting, so the host's delays count only if it cannot keep up.
    """
    cuda = Cuda()
    with cuda.current():
        stream = cuda.stream()
        source, target = (_array(cuda.memory(batch.nbytes), batch, stream) for _ in range(2))
        cuda.copy(arrays.view(source).address, batch.ctypes.data, batch.nbytes, stream)
        # The first run is not timed: it sets up the check for NaN.
        ends = [cuda.event(timed=True) for _ in range(runs + 1)]
        for end in ends:
            if isinstance(runner, Denoiser):
                runner.enqueue(source, target)
            else:
                runner.enqueue(arrays.view(source), arrays.view(target), [stream])
            cuda.call("cuEventRecord", end, stream)
        while_busy()
        runner.wait()
        cuda.call("cuStreamSynchronize", stream)
        times = [cuda.call("cuEventElapsedTime", *pair) / len(batch) for pair in pairwise(ends)]
        cuda.close()
    return times


def _array(address: int, like: Batch, stream: int) -> SimpleNamespace:
    facts = {"shape": like.shape, "typestr": "<f4", "data": (address, False), "stream": stream}
    return SimpleNamespace(__cuda_array_interface__=facts | {"version": 3})
