"""Matrix products on tensor cores, in fp16 or with the accuracy of fp32.

An operand is a tuple of fp16 parts that add up to its value. In fp16 it has one part. In fp32 a
second part holds what rounding took from the first, and together they keep 22 of fp32's 24 bits.
Sums are in fp32 either way. A value beyond fp16's range gives NaN or infinity, which is reported.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

PARTS = {"fp16": 1, "fp32": 2}
DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


def split_weights(weights: Tensor, parts: int) -> Tensor:
    """The fp16 parts of `weights`, along a new first axis."""
    high = weights.half()
    return torch.stack([high, (weights - high).half()][:parts])


@triton.jit
def split(x: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    high = x.to(tl.float16)
    parts = (high,)
    if PARTS == 2:
        parts += ((x - high.to(tl.float32)).to(tl.float16),)
    return parts


@triton.jit
def load_parts(pointers: tl.tensor, apart: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """Load weights whose parts lie so many values `apart`."""
    parts = (tl.load(pointers),)
    if PARTS == 2:
        parts += (tl.load(pointers + apart),)
    return parts


@triton.jit
def dot(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`. The product of the two small parts is too small to count."""
    if len(a) == 2:
        total = tl.dot(a[1], b[0], total)
    if len(b) == 2:
        total = tl.dot(a[0], b[1], total)
    return tl.dot(a[0], b[0], total)
