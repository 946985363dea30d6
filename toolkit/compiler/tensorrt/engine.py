"""Builds a TensorRT plan from an ONNX graph, with TensorRT 10.16, 11 or TensorRT-RTX."""

from typing import Any

from toolkit import cache
from toolkit.compiler.tensorrt import plugin
from toolkit.errors import ToolkitError, UnavailableError
from toolkit.gpu import driver
from toolkit.runtimes import nvidia
from toolkit.spec import INPUT, USUAL_SIDE, Shape, Spec

# Activation memory is planned for a profile's largest shape.
DYNAMIC_MAX_SIDE = 1024


def target_gpu() -> driver.Gpu | None:
    """Return the GPU to build for, or None where TensorRT-RTX has none that it can run on."""
    trt = nvidia.library()
    try:
        nvidia.check_supports(trt, gpu := driver.gpu())
    except UnavailableError:
        if trt.__name__ != "tensorrt_rtx":
            raise
        return None
    return gpu


def profile_shapes(spec: Spec) -> tuple[Shape, Shape, Shape]:
    """The smallest, the usual and the largest input."""
    sides = spec.min_side, min(max(USUAL_SIDE, spec.min_side), spec.max_side), spec.max_side
    sizes = [spec.size or (side, side) for side in sides]
    smallest, usual, largest = ((spec.batch or 1, spec.channels, *size) for size in sizes)
    return smallest, usual, largest


def build_plan(graph: bytes, spec: Spec) -> bytes:
    """Precision comes from the graph's types; `spec` gives the shapes."""
    spec.check_suits_gpu()
    gpu, trt = target_gpu(), nvidia.library()
    if spec.reduction is not None and spec.reduction.fused:
        plugin.register()
    builder = trt.Builder(nvidia.logger(trt))
    # TensorRT 10 needs the flag; in 11 every network is strongly typed.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, nvidia.logger(trt))
    if not parser.parse(graph):
        raise _failed("; ".join(str(parser.get_error(i)) for i in range(parser.num_errors)))
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if spec.lean:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        # The plan would otherwise carry a copy of that runtime, as host code.
        config.set_flag(trt.BuilderFlag.EXCLUDE_LEAN_RUNTIME)
    profile = builder.create_optimization_profile()
    profile.set_shape(INPUT, *profile_shapes(spec))
    config.add_optimization_profile(profile)

    timings_name = cache.key("timings", trt.__name__, trt.__version__, gpu)
    # TensorRT-RTX times nothing while it builds, and has deprecated the cache.
    timed = trt.__name__ == "tensorrt"
    timings = _attach_timings(config, cache.get(timings_name) or b"") if timed else None
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise _failed(nvidia.last_error(trt))
    if timings is not None and (recorded := timings.serialize()) is not None:
        cache.put(timings_name, bytes(recorded))
    return bytes(plan)


def _attach_timings(config: Any, stored: bytes) -> Any:
    """Return the timing cache, which must outlive the build."""
    timings = config.create_timing_cache(stored)
    attached = timings is not None and config.set_timing_cache(timings, ignore_mismatch=False)
    return timings if attached else None


def _failed(reason: str) -> ToolkitError:
    return ToolkitError(
        f"TensorRT cannot build the graph: {reason}\n"
        "Try a fixed size with --res, or export to .onnx and use another runtime."
    )
