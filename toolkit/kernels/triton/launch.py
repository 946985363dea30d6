"""One call of a kernel, as data: it can be run, timed, or compiled for a GPU that is not here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32"}
WARP = 32


@dataclass(frozen=True)
class Tile:
    """How a kernel divides its work. `sizes` are constants of the kernel."""

    sizes: dict[str, int]
    warps: int = 4
    stages: int = 1
    registers: int | None = None

    @property
    def options(self) -> dict[str, int | None]:
        limits = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        # Triton means to stop fusing products and sums unless it is asked to.
        return limits | {"enable_fp_fusion": True}


@dataclass(frozen=True)
class Launch:
    """The arguments are in TensorRT's order: input tensors, numbers, and last the output.

    Each of `tiles` gives the same result. The first fits every GPU that the kernels support.
    """

    kernel: Any
    programs: Callable[[Tile], int]
    arguments: tuple[Tensor | int, ...]
    constants: dict[str, Any]
    tiles: Sequence[Tile]

    @property
    def output(self) -> Tensor:
        output = self.arguments[-1]
        assert isinstance(output, Tensor)
        return output

    def run(self, tile: Tile | None = None) -> Tensor:
        tile = tile or self.tiles[0]
        tensors = [value for value in self.arguments if isinstance(value, Tensor)]
        if not all(tensor.is_contiguous() and tensor.numel() < 2**31 for tensor in tensors):
            raise ValueError("the kernels take contiguous tensors of under 2**31 values")
        grid = (self.programs(tile),)
        self.kernel[grid](*self.arguments, **self.constants, **tile.sizes, **tile.options)
        return self.output

    def warm_up(self, tile: Tile) -> None:
        """Compile what `run` will need on the current GPU."""
        self.kernel.warmup(*self.arguments, **self.constants, **tile.sizes, **tile.options, grid=1)

    def compile(self, capability: str, tile: Tile | None = None) -> Any:
        """Compile for tensors of these types, at any size."""
        tile = tile or self.tiles[0]
        types = [POINTERS[x.dtype] if isinstance(x, Tensor) else "i32" for x in self.arguments]
        constants = self.constants | tile.sizes
        signature = dict(zip(self.kernel.arg_names, types, strict=False))
        aligned = {(i,): [["tt.divisibility", 16]] for i, t in enumerate(types) if t != "i32"}
        signature |= {name: "constexpr" for name in self.kernel.arg_names if name in constants}
        source = triton.compiler.ASTSource(self.kernel, signature, constants, aligned)
        target = GPUTarget("cuda", int(capability.replace(".", "")), WARP)
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.disable_line_info = True  # It would hold local paths.
            return triton.compile(source, target, tile.options)
