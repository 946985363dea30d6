"""One call of a kernel, as data: it can be run, or compiled for a GPU that is not here."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32"}
WARP = 32


@dataclass(frozen=True)
class Launch:
    """The arguments are in TensorRT's order: input tensors, integers, and last the output."""

    kernel: Any
    programs: int
    arguments: tuple[Tensor | int, ...]
    constants: dict[str, Any]
    warps: int
    stages: int

    def run(self) -> Tensor:
        tensors = [value for value in self.arguments if isinstance(value, Tensor)]
        if not all(tensor.is_contiguous() and tensor.numel() < 2**31 for tensor in tensors):
            raise ValueError("the kernels take contiguous tensors of under 2**31 values")
        options = {"num_warps": self.warps, "num_stages": self.stages}
        self.kernel[(self.programs,)](*self.arguments, **self.constants, **options)
        return tensors[-1]

    def compile(self, capability: str) -> Any:
        """Compile for tensors of these types, at any size."""
        types = [POINTERS[x.dtype] if isinstance(x, Tensor) else "i32" for x in self.arguments]
        signature = dict(zip(self.kernel.arg_names, types, strict=False))
        aligned = {(i,): [["tt.divisibility", 16]] for i, t in enumerate(types) if t != "i32"}
        signature |= dict.fromkeys(self.constants, "constexpr")
        source = triton.compiler.ASTSource(self.kernel, signature, self.constants, aligned)
        target = GPUTarget("cuda", int(capability.replace(".", "")), WARP)
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.disable_line_info = True  # It would hold local paths.
            options = {"num_warps": self.warps, "num_stages": self.stages}
            return triton.compile(source, target, options)
