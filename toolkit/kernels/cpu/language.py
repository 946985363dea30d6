"""The language of the kernels: Python that writes LLVM's instructions as it runs.

A Python loop unrolls, and `loop` stays a loop. Memory is addressed in words of 4 bytes, so a pair
of int16 values sits wherever a float does. A vector may have any length, and LLVM spreads it over
as many registers as it takes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from toolkit.runtimes.processor import InstructionSet, target_machine

FLOAT, SHORT, INT, INDEX = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
POINTER, VOID = ir.PointerType(), ir.VoidType()
LINE = 16
"""The words in a cache line."""

type Number = Value | float
type Index = Value | int

_tracing: ContextVar[tuple[Any, InstructionSet]] = ContextVar("tracing")


def builder() -> Any:
    return _tracing.get()[0]


def isa() -> InstructionSet:
    return _tracing.get()[1]


def _operator(on_floats: str, on_ints: str, swapped: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: Number) -> "Value":
        x, y = _alike(other, self) if swapped else _alike(self, other)
        if self.element == FLOAT:
            # "contract" lets a product and a sum become one instruction, and changes nothing else.
            return Value(getattr(builder(), on_floats)(x, y, flags=["contract"]))
        return Value(getattr(builder(), on_ints)(x, y))

    return apply


class Value:
    """A number or a vector. Beside a vector, a number stands for itself in every lane."""

    def __init__(self, instruction: Any) -> None:
        self.ir = instruction
        self.length: int = getattr(instruction.type, "count", 0)
        self.element = instruction.type.element if self.length else instruction.type

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __lshift__, __and__ = _operator("", "shl"), _operator("", "and_")

    def compare(self, test: str, other: Number) -> "Value":
        """No test holds for NaN."""
        how = builder().fcmp_ordered if self.element == FLOAT else builder().icmp_signed
        return Value(how(test, *_alike(self, other)))

    def __lt__(self, other: Number) -> "Value":
        return self.compare("<", other)

    def __gt__(self, other: Number) -> "Value":
        return self.compare(">", other)

    def bits_as(self, element: Any, length: int | None = None) -> "Value":
        return Value(builder().bitcast(self.ir, _type(element, length or self.length)))

    def to_float(self) -> "Value":
        return Value(builder().sitofp(self.ir, _type(FLOAT, self.length)))

    def to_index(self) -> "Value":
        return Value(builder().sext(self.ir, INDEX))


def _type(element: Any, length: int) -> Any:
    return ir.VectorType(element, length) if length else element


def full(x: Number, length: int = 0, element: Any = FLOAT) -> Value:
    """`x` in every lane, or as a number."""
    if not isinstance(x, Value):
        number = float(np.float32(x)) if element == FLOAT else int(x)
        return Value(ir.Constant(_type(element, length), [number] * length or number))
    if x.length or not length:
        return x
    first = Value(builder().insert_element(_type(x.element, 1)(None), x.ir, INT(0)))
    return shuffle(first, first, [0] * length)


def index(x: Index) -> Value:
    return full(x, element=INDEX)


def _alike(*numbers: Number, length: int = 0) -> list[Any]:
    values = [x for x in numbers if isinstance(x, Value)]
    length = max([length, *(value.length for value in values)])
    return [full(x, length, values[0].element if values else FLOAT).ir for x in numbers]


def where(condition: Value, yes: Number, no: Number) -> Value:
    return Value(builder().select(condition.ir, *_alike(yes, no, length=condition.length)))


def at_least(x: Value, floor: Number) -> Value:
    """NaN in `x` stays NaN."""
    return where(x < floor, floor, x)


def at_most(x: Value, ceiling: Number) -> Value:
    """NaN in `x` stays NaN."""
    return where(x > ceiling, ceiling, x)


def shuffle(x: Value, y: Value, lanes: Iterable[int]) -> Value:
    """Pick from the lanes of `x`, which those of `y` follow."""
    picks = list(lanes)
    return Value(builder().shuffle_vector(x.ir, y.ir, ir.Constant(_type(INT, len(picks)), picks)))


def resized(x: Value, length: int) -> Value:
    """Cut short, or filled up with zeros."""
    if x.length == length:
        return x
    return shuffle(x, full(0, x.length, x.element), (min(i, x.length) for i in range(length)))


def call(name: str, result: Any, *arguments: Any) -> Value:
    """Call one of LLVM's intrinsics, or a function of the C library."""
    module, signature = builder().module, ir.FunctionType(result, [a.type for a in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(builder().call(function, arguments))


def intrinsic(name: str, *numbers: Number) -> Value:
    """One of LLVM's functions of floats, such as sqrt."""
    arguments = _alike(*numbers)
    length = Value(arguments[0]).length
    return call(f"llvm.{name}.{f'v{length}' if length else ''}f32", arguments[0].type, *arguments)


@dataclass(frozen=True)
class Memory:
    pointer: Any

    def __add__(self, words: Index) -> "Memory":
        if isinstance(words, int) and not words:
            return self
        return Memory(builder().gep(self.pointer, [index(words).ir], source_etype=FLOAT))

    def load(self, at: Index, length: int = 0, element: Any = FLOAT) -> Value:
        return Value(builder().load((self + at).pointer, typ=_type(element, length), align=4))

    def store(self, at: Index, value: Value) -> None:
        builder().store(value.ir, (self + at).pointer, align=4)

    def index_at(self, entry: Index) -> Value:
        """An entry of a table of 64-bit numbers."""
        return self.load(entry * 2, element=INDEX)

    def follow(self, entry: Index) -> "Memory":
        """Where an entry of a table of addresses points."""
        return Memory(self.load(entry * 2, element=POINTER).ir)

    def prefetch(self, at: Index) -> None:
        """A hint, which is harmless at any address."""
        call("llvm.prefetch.p0", VOID, (self + at).pointer, INT(0), INT(2), INT(1))


class Variable:
    """A value that is carried round a loop."""

    def __init__(self, first: Value) -> None:
        with builder().goto_entry_block():
            self._cell = builder().alloca(first.ir.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._cell))

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(value.ir, self._cell)


def while_(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in while_(test)` traces its body once, as do the loops below."""
    b = builder()
    body, after = b.append_basic_block(), b.append_basic_block()
    b.cbranch(condition().ir, body, after)
    b.position_at_end(body)
    yield
    b.cbranch(condition().ir, body, after)
    b.position_at_end(after)


def loop(start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
        yield from range(start, stop, step)
        return
    i = Variable(index(start))
    for _ in while_(lambda: i.value < stop):
        yield (now := i.value)
        i.value = now + step


def chunks(total: int, size: int) -> Iterator[tuple[Index, int]]:
    """The start and length of each piece: a loop over the whole ones, and then the rest."""
    whole = total - total % size
    for start in loop(0, whole, size):
        yield start, size
    if whole < total:
        yield whole, total - whole


def compile_function(
    name: str, body: Callable[..., None], parameters: Sequence[Any], target: InstructionSet
) -> bytes:
    """Trace `body`, which gets a Memory for each pointer, and return an object file."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(VOID, parameters), name)
    function.attributes.add("nounwind")
    token = _tracing.set((ir.IRBuilder(function.append_basic_block()), target))
    try:
        body(*(Memory(a) if a.type == POINTER else Value(a) for a in function.args))
        builder().ret_void()
    finally:
        _tracing.reset(token)
    machine = target_machine(target)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    # This pass puts Variables in registers. The kernels are written so as to need no other.
    passes = llvm.create_new_function_pass_manager()
    passes.add_sroa_pass()
    options = llvm.create_pipeline_tuning_options(2)
    passes.run(parsed.get_function(name), llvm.create_pass_builder(machine, options))
    return bytes(machine.emit_object(parsed))
