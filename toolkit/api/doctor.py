"""What is installed here, and what can run."""

import platform
from dataclasses import dataclass
from importlib import metadata

from toolkit import __version__, cache, runtimes
from toolkit.compiler.tensorrt.engine import target_gpu
from toolkit.errors import ToolkitError, first_line
from toolkit.files import is_writable
from toolkit.gpu import driver
from toolkit.kernels.triton import support
from toolkit.runtimes import nvidia
from toolkit.runtimes.threads import thread_count

PACKAGES = (
    "llvmlite",
    "torch",
    "onnx",
    "onnxscript",
    "onnxruntime-gpu",
    "triton",
    "cuda-bindings",
    "pydicom",
)


@dataclass(frozen=True)
class Check:
    """`detail` names versions and hardware or, if not `ok`, the cause and the next step."""

    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Environment:
    toolkit: str
    python: str
    system: str
    threads: int
    packages: dict[str, str]
    checks: list[Check]


def check_runtime(name: str, device: str) -> Check:
    try:
        return Check(f"{name} on {device}", True, runtimes.backend(name).check(device))
    except ToolkitError as error:
        return Check(f"{name} on {device}", False, str(error))


def describe() -> Environment:
    """The facts that a benchmark records. They hold no path and no host name."""
    libraries = (name for name in reversed(runtimes.RUNTIMES) if name != runtimes.NATIVE)
    names = dict.fromkeys([*libraries, *PACKAGES])
    packages = {n: found.version for n in names for found in metadata.distributions(name=n)}
    checks = [check_runtime(n, d) for n, entry in runtimes.RUNTIMES.items() for d in entry.devices]
    system = f"{platform.system()} {platform.machine()}"
    python = platform.python_version()
    return Environment(__version__, python, system, thread_count(), packages, checks)


def doctor() -> Environment:
    """Check each runtime on each device, engine building, kernels and the cache."""
    found = describe()
    try:
        gpu, trt = target_gpu(), nvidia.library()
        target = f"for {gpu.name}" if gpu else "without a GPU, so engines are not run"
        found.checks.append(
            Check("engine building", True, f"{trt.__name__} {trt.__version__} {target}")
        )
    except ToolkitError as error:
        found.checks.append(Check("engine building", False, str(error)))
    try:
        reason = support.obstacle(driver.gpu().capability)
    except ToolkitError as error:
        reason = first_line(error)
    detail = reason or f"Triton {support.triton_version()}"
    found.checks.append(Check("fused kernels", reason is None, detail))
    if {"onnxruntime", "onnxruntime-gpu"} <= found.packages.keys():
        advice = (
            "onnxruntime and onnxruntime-gpu overwrite each other.\nUninstall both, then add one."
        )
        found.checks.append(Check("onnxruntime packages", False, advice))
    found.checks.append(Check("cache", is_writable(cache.folder()), str(cache.folder())))
    return found
