"""A model on a runtime, callable on arrays of any size that the model takes."""

import threading
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from toolkit import DEFAULT_MODEL, parity, runtimes
from toolkit.errors import ToolkitError
from toolkit.export import specialise
from toolkit.files import PathLike
from toolkit.models import Model, Range, resolve
from toolkit.progress import Progress, silent
from toolkit.runtimes import Batch, Runtime, tensorrt
from toolkit.spec import Shape, check_precision

# Each holds its own buffers.
LOADED_SHAPES = 3


def load(
    model: PathLike = DEFAULT_MODEL,
    *,
    runtime: str | None = None,
    device: str | None = None,
    precision: str = "fp32",
    weights: PathLike | None = None,
    range: Range | None = None,
    progress: Progress = silent,
) -> "Denoiser":
    """Load `model` on the fastest runtime for `device`: the CPU, unless it is an engine."""
    check_precision(precision)
    return Denoiser(resolve(model, weights, range), runtime, device, progress)


class Denoiser:
    """Call it on pixels in the model's unit. Threads may share it; their calls take turns."""

    def __init__(
        self,
        model: Model,
        runtime: str | None = None,
        device: str | None = None,
        progress: Progress = silent,
    ) -> None:
        self.name, self.spec = model.name, model.spec
        engine = model.spec.engine
        if engine is not None and device != "cpu":
            tensorrt.check_engine(engine, model.name)
        self.runtime, self.device = runtimes.choose(model.kind, runtime, device)
        specialise.check_weights(model)
        self._model: Model | None = model
        self._progress = progress
        self._loaded: dict[Shape | None, Runtime] = {}
        self._lock = threading.Lock()
        if engine is not None:
            # Also after a verified build: the plan may now meet another GPU or driver.
            parity.check_probe(model.name, self._runtime_for(engine.probe.shape).run, engine.probe)

    def __call__(self, pixels: ArrayLike) -> Batch:
        """Denoise (H, W), (slices, H, W) or (slices, channels, H, W); return float32 alike."""
        array = np.asarray(pixels)
        images = self._as_nchw(array)
        result = np.empty(images.shape, np.float32)
        step = self.spec.batch or 1
        _, channels, height, width = images.shape
        for first in range(0, len(images), step):
            count = min(step, len(images) - first)
            # A fixed batch is filled up with copies of its last slice.
            picks = np.minimum(np.arange(first, first + step), len(images) - 1)
            batch = np.ascontiguousarray(images[picks], np.float32)
            if (bad := _first_not_finite(batch)) is not None:
                raise ToolkitError(
                    f"Slice {first + bad} of the input holds NaN or infinite values.\n"
                    f"Replace them, for example with -2000, which counts as padding."
                )
            with self._lock:
                output = self._runtime_for((step, channels, height, width)).run(batch)
            if (bad := _first_not_finite(output)) is not None:
                raise ToolkitError(
                    f"{self.name} gave NaN or infinite values for slice {first + bad}.\n"
                    "Do not use this model on such images; check its weights and range."
                )
            result[first : first + count] = output[:count]
        return result.reshape(array.shape)

    def close(self) -> None:
        """Free the runtime's memory."""
        with self._lock:
            self._model = None
            self._loaded.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _as_nchw(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "iuf":
            raise ToolkitError(f"The pixels are {array.dtype}.\nGive numbers in {self.spec.unit}.")
        channels = self.spec.channels
        if array.ndim in (2, 3) and channels == 1:
            array = array[None, None] if array.ndim == 2 else array[:, None]
        if array.ndim != 4 or array.shape[1] != channels:
            grey = "(H, W), (slices, H, W) or " if channels == 1 else ""
            raise ToolkitError(
                f"{self.name} cannot take the shape {array.shape}.\n"
                f"Give {grey}(slices, {channels}, H, W)."
            )
        self.spec.check_size(array.shape[2], array.shape[3], self.name)
        return array

    def _runtime_for(self, shape: Shape) -> Runtime:
        if self._model is None:
            raise ToolkitError("This denoiser is closed.\nCall toolkit.load again.")
        key = None if self._model.kind == "engine" else shape
        runtime = self._loaded.pop(key, None)
        if runtime is None:
            if len(self._loaded) == LOADED_SHAPES:
                del self._loaded[next(iter(self._loaded))]
            task = f"Optimising and verifying {self.name} for {shape[2]}x{shape[3]}"
            runtime = specialise.start(
                self._model, shape, self.runtime, self.device, lambda: self._progress(task, 0, None)
            )
        self._loaded[key] = runtime
        return runtime


def _first_not_finite(batch: Batch) -> int | None:
    finite = np.isfinite(batch).all((1, 2, 3))
    return None if finite.all() else int(finite.argmin())
