"""A kernel with all that it reads and writes, as the scheduler and the linker need to know it."""

from dataclasses import dataclass, field

from toolkit.compiler.native.graph import Array, Node
from toolkit.kernels.cpu.task import Kernel

ZEROS = -1
"""Stands for a row of zeros in a table of rows."""


@dataclass(frozen=True)
class Read:
    """A table of `rows` of one map. Output row y takes `span` entries from `y * stride`.

    Each entry points `offset` words into its row, and the kernel reads up to word `end` of the row.
    """

    source: Node
    rows: Array
    offset: Array | int
    end: int
    stride: int = 1
    span: int = 1


@dataclass
class Step:
    """The kernel works on whole `tiles`, and so may compute rows and columns beyond the map.

    `order` has the row that each entry of the output's table is. `cycles` is a rough time for one
    pixel, and a task should have at least `fewest_pixels`.
    """

    kernel: Kernel
    output: Node
    order: Array
    reads: list[Read]
    constants: list[Array] = field(default_factory=list)
    tile: tuple[int, int] = (1, 1)
    cycles: float = 1
    fewest_pixels: int = 1


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
