"""Compiles every kernel for the GPUs named as arguments, and prints what each uses, as JSON.

It is a program, because a process that interprets Triton cannot also compile it.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton

from toolkit import kernels
from toolkit.export import plugin
from toolkit.gpu import finite
from toolkit.kernels import conv, swin
from toolkit.networks.swin import SwinBlock

TOOLS = triton.knobs.nvidia


def launches(c):
    x, filters = torch.zeros(1, 8, 8, c).half(), torch.zeros(4, 1, 2, 2)
    one, two, head, tail = (torch.nn.Conv2d(*n, 3) for n in ((c, c), (2 * c, c), (4, c), (c, 4)))
    for size in kernels.HEAD_SIZES:
        yield (
            f"swin, heads of {size}",
            swin.swin_block(x, *swin.pack(SwinBlock(c, c // size, 8, 4))),
        )
    yield "conv", conv.conv3(x, *conv.pack(one))
    yield "conv, relu", conv.conv3(x, *conv.pack(one), relu=True)
    yield "conv, skip", conv.conv3(x, *conv.pack(one), skip=x)
    yield "conv, two maps", conv.conv3(x, *conv.pack(two, 2), beside=x)
    yield "head", conv.head(torch.zeros(1, 1, 16, 16), *conv.pack_head(head, filters))
    yield "tail", conv.tail(x, *conv.pack_tail(tail, filters))


def usage(folder, cubin):
    (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
    text = subprocess.check_output([TOOLS.cuobjdump.path, "-res-usage", file], text=True)
    return {key.lower(): int(n) for key, n in re.findall(r"(REG|STACK|LOCAL):(\d+)", text)}


def assemble(folder, ptx, capability):
    (file := Path(folder, "kernel.ptx")).write_text(ptx)
    target = "sm_" + capability.replace(".", "") + "a" * (capability == "9.0")
    subprocess.check_call([TOOLS.ptxas.path, "-arch", target, file, "-o", f"{file}.cubin"])
    return usage(folder, Path(f"{file}.cubin").read_bytes())


def describe(folder, capability):
    found = {"finite": assemble(folder, finite.SOURCE, capability)}
    for width in kernels.WIDTHS:
        for name, launch in launches(width):
            kernel = launch.compile(capability)
            found[f"{name}, width {width}"] = usage(folder, kernel.asm["cubin"]) | {
                "shared": kernel.metadata.shared,
                "products": sorted(set(re.findall(r"\b(wgmma|mma)\.", kernel.asm["ptx"]))),
            }
    shapes = (1, 256, 256, 64), (768, 64), (448,), (4, 8, 64, 64)
    ptx = plugin.compile_for_engine(swin.outline(*shapes), capability).ptx
    entry = ptx[ptx.index(".entry") :].partition(")")[0]
    found["plugin"] = assemble(folder, ptx, capability) | {
        "parameters": re.findall(r"\.param \.(\w+)", entry),
        "paths": ".py" in ptx,
    }
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        print(
            json.dumps({capability: describe(scratch, capability) for capability in sys.argv[1:]})
        )
