"""The instruction sets that native code is compiled for, and which of them this CPU has."""

import functools
import os
import platform
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm

from toolkit.errors import ToolkitError, UnavailableError

VARIABLE = "TOOLKIT_ISA"


@dataclass(frozen=True)
class InstructionSet:
    """It has so many vector `registers`, each of so many `lanes` of 32 bits.

    `level` is LLVM's name for the baseline, and `features` are what a CPU must report.
    """

    name: str
    lanes: int
    registers: int
    level: str
    features: tuple[str, ...]


_V3 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
AVX512 = InstructionSet("avx512", 16, 32, "x86-64-v4", (*_V4, "avx512vnni"))
AVX2 = InstructionSet("avx2", 8, 16, "x86-64-v3", _V3)
INSTRUCTION_SETS = {isa.name: isa for isa in (AVX512, AVX2)}


@functools.cache
def supported() -> tuple[InstructionSet, ...]:
    """Those that this machine can run, the fastest first."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return ()
    found = llvm.get_host_cpu_features()
    return tuple(isa for isa in INSTRUCTION_SETS.values() if all(map(found.get, isa.features)))


def chosen() -> InstructionSet:
    """The fastest, unless the environment names one."""
    step = "Use --runtime openvino."
    if not supported():
        raise UnavailableError(f"native needs Linux on an x86-64 CPU with AVX2.\n{step}")
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise UnavailableError(
            f"This system forbids running code compiled in memory.\n{step}"
        ) from error
    names = [isa.name for isa in supported()]
    name = os.environ.get(VARIABLE) or names[0]
    if name not in names:
        raise ToolkitError(
            f"{VARIABLE} is {name!r}, which this CPU cannot run.\n"
            f"Unset it, or choose from: {', '.join(names)}."
        )
    return INSTRUCTION_SETS[name]


def int8_gain() -> float:
    """How many times as fast as in fp32 this CPU can multiply in its narrowest type, at most."""
    found = llvm.get_host_cpu_features()
    gains = {"amx-int8": 16, "avx512vnni": 4, "avxvnni": 4}
    return next((gain for feature, gain in gains.items() if found.get(feature)), 2.5)


def target_machine(isa: InstructionSet) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Without this tuning, LLVM splits every second vpdpwssd into a product and a sum.
    features = ",".join(f"+{feature}" for feature in (*isa.features, "fast-dpwssd"))
    # Loading may put code and its constants gigabytes apart, so addresses have all 64 bits.
    return llvm.Target.from_default_triple().create_target_machine(
        isa.level, features, opt=2, reloc="static", codemodel="large"
    )
