"""Takes a graph through every stage of the compiler."""

import msgspec

from toolkit.compiler.native.fusion import fuse
from toolkit.compiler.native.graph import Node, in_order
from toolkit.compiler.native.linker import link
from toolkit.compiler.native.lowering import Options, lower, takes_epilogue


def compile_graph(output: Node, options: Options, threads: int) -> tuple[bytes, list[str]]:
    """What the runtime `native` loads, and the kind of each of its kernels that is in int16.

    `output` is as `reader.read` gives it.
    """
    image = next(node for node in in_order(output) if type(node) is Node)
    steps = [lower(group, options) for group in fuse(output, takes_epilogue)]
    reduced = [type(step.kernel).__name__ for step in steps if getattr(step.kernel, "int16", False)]
    return msgspec.msgpack.encode(link(image, steps, options.isa, threads)), reduced
