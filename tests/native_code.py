"""Runs small modules and graphs as native code, with every buffer beside a page that faults."""

import ctypes
import dataclasses
import mmap

import msgspec
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from toolkit.compiler.native import memory, reader
from toolkit.compiler.native.driver import compile_graph
from toolkit.compiler.native.lowering import Options
from toolkit.kernels.cpu import language, matmul
from toolkit.runtimes import native, processor

needs_native = pytest.mark.skipif(not processor.supported(), reason="this CPU has no AVX2")
# The layouts and loops of AVX-512, in instructions that every supported CPU has.
SIXTEEN_LANES = dataclasses.replace(processor.AVX2, lanes=16, registers=32)
TARGETS = [
    pytest.param(processor.AVX2, id="avx2"),
    pytest.param(processor.AVX512, id="avx512")
    if processor.AVX512 in processor.supported()
    else pytest.param(SIXTEEN_LANES, id="avx512-emulated"),
]
_add_pairs = matmul.add_pairs


def _in_halves(total, x, y):
    if language.isa() != SIXTEEN_LANES:
        return _add_pairs(total, x, y)
    low, high = (
        _add_pairs(*(language.shuffle(v, v, range(first, first + 8)) for v in (total, x, y)))
        for first in (0, 8)
    )
    return language.shuffle(low, high, range(16))


def guarded(at_end):
    """Stands in for `native.allocate`. The buffers begin, or end, at a page without access."""
    protect = ctypes.CDLL(None).mprotect

    def one(size):
        room = size + -size % mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
        for guard in (0, mmap.PAGESIZE + room):
            address = ctypes.c_void_p(pages.ctypes.data + guard)
            assert protect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        start = mmap.PAGESIZE + (room - size) * at_end
        return pages[start : start + size]

    return lambda sizes: [one(size) for size in sizes]


def execute(output, x, isa=processor.AVX2, *, int16=False, threads=2, **options):
    """Run the node `output` of the compiler's graph on `x`, against each guard in turn."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "add_pairs", _in_halves)
        patch.setattr(memory, "SIZE_DIGITS", 64)  # Rounding sizes up would hide an overrun.
        program, _ = compile_graph(output, Options(isa, int16, int16, **options), threads)
        executable, results = msgspec.msgpack.decode(program, type=native.Executable), []
        for at_end in (False, True):
            patch.setattr(native, "allocate", guarded(at_end))
            loaded = native.Loaded(executable, threads)
            if at_end:  # Nothing of an earlier image may reach the next.
                loaded.run(np.full_like(x, np.nan))
            results.append(loaded.run(x))
    np.testing.assert_array_equal(*results)
    return results[0]


def run_node(op, x, *constants, isa=processor.AVX2, int16=False, winograd=True, **attributes):
    """One ONNX operator, of `x` and of `constants` of which any may be None."""
    names = [f"c{i}" * (each is not None) for i, each in enumerate(constants)]
    node = helper.make_node(op, ["x", *names], ["y"], **attributes)
    model = model_of([node], {n: c for n, c in zip(names, constants, strict=True) if n})
    return execute(reader.read(model, x.shape), x, isa, int16=int16, winograd=winograd)


def model_of(nodes, constants=None):
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    tensors = [numpy_helper.from_array(np.asarray(c), n) for n, c in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", *ends, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
