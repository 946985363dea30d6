"""The Swin kernel as an ahead-of-time TensorRT plugin. No TensorRT has built it yet.

The engine holds the kernel's PTX, so it loads without Python, Triton or a plugin library.
"""

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from toolkit.errors import ToolkitError, first_line, require
from toolkit.gpu.driver import gpu
from toolkit.kernels.triton.support import NAMESPACE, OPERATOR
from toolkit.runtimes import nvidia
from toolkit.spec import Spec

if TYPE_CHECKING:
    from toolkit.kernels.triton.launch import Launch

# A kernel must ask for more, which TensorRT is not documented to do.
MOST_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Compiled:
    name: str
    ptx: str
    threads: int
    shared_bytes: int


def obstacle(spec: Spec) -> str | None:
    """Why an engine for `spec` cannot hold the plugin, unless it can."""
    if not hasattr(nvidia.library(), "QuickPluginCreationRequest"):
        return f"{nvidia.library().__name__} has no ahead-of-time plugins"
    if spec.size is None:
        # With such a plugin, TensorRT 11.1 and 11.2 leak memory at each change of shape.
        return "the plugin needs a fixed size: give --res"
    return None


@functools.cache
def register() -> None:
    """Let TensorRT's parser resolve our nodes. It reads these functions' names and annotations."""
    from toolkit.kernels.triton import swin

    trtp: Any = require("tensorrt.plugin", "tensorrt")
    Desc = trtp.TensorDesc

    def describe(x: Desc, weights: Desc, biases: Desc, position: Desc) -> Desc:  # type: ignore[valid-type]
        return x.like()  # type: ignore[attr-defined,no-any-return]

    def implement(x, weights, biases, position, outputs, tactic):  # type: ignore[no-untyped-def]
        launch = swin.outline(*(tuple(each.shape) for each in (x, weights, biases, position)))
        kernel = compile_for_engine(launch, gpu().capability)
        sizes = trtp.KernelLaunchParams(
            grid_x=launch.programs(launch.tiles[0]),
            block_x=kernel.threads,
            shared_mem=kernel.shared_bytes,
        )
        integers = [trtp.SymInt32(value) for value in launch.arguments if isinstance(value, int)]
        return kernel.name, kernel.ptx, sizes, trtp.SymIntExprs.from_tuple(integers)

    returns = tuple[str, str, trtp.KernelLaunchParams, trtp.SymExprs]
    implement.__annotations__["return"] = returns
    try:
        trtp.register(f"{NAMESPACE}::{OPERATOR}")(describe)
        trtp.aot_impl(f"{NAMESPACE}::{OPERATOR}")(implement)
    except (ValueError, TypeError, AttributeError) as error:  # NVIDIA calls this API experimental.
        raise ToolkitError(f"TensorRT refuses the plugin: {first_line(error)}.") from error


def compile_for_engine(launch: "Launch", capability: str) -> Compiled:
    """PTX that takes exactly the arguments of `launch`, which are all that TensorRT passes."""
    kernel = launch.compile(capability)
    ptx, facts = kernel.asm["ptx"], kernel.metadata
    if facts.shared > MOST_SHARED_BYTES:
        raise ToolkitError(f"The kernel needs {facts.shared} bytes of shared memory.")
    # Triton appends pointers to scratch memory, which this kernel has no use for.
    declared = re.findall(rf"\.param [^,()]* ({facts.name}_param_\d+)", ptx)
    for extra in declared[len(launch.arguments) :]:
        ptx = re.sub(rf",\s*\.param [^,()]* {extra}\b", "", ptx)
        if re.search(rf"{extra}\b", ptx):
            raise ToolkitError("This Triton gives the kernel an argument that TensorRT cannot.")
    return Compiled(facts.name, ptx, facts.num_warps * facts.warp_size, facts.shared)
