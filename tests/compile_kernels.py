"""Compiles the kernels for a compute capability, such as 9.0, and prints what each uses, as JSON.

With --every it compiles more kinds of layer, at every tile size, which takes minutes.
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
from triton.backends.nvidia.compiler import get_ptxas

from helpers import contract
from toolkit.compiler.tensorrt import plugin
from toolkit.gpu import finite
from toolkit.kernels.triton import conv, scaling, swin
from toolkit.kernels.triton.matmul import PARTS
from toolkit.networks.swin import SwinBlock

TOOLS = triton.knobs.nvidia


def launches(parts, every):
    dtype = torch.half if parts == 1 else torch.float
    blocks = [(64, 8), (32, 16)] + [(64, 16), (32, 8)] * every
    for width, head in blocks:
        packed = swin.pack(SwinBlock(width, width // head, 8, 4), parts)
        x = torch.zeros(1, 8, 8, width, dtype=dtype)
        yield f"swin {width}, heads of {head}", swin.swin_block(x, *packed)
    layers = {
        "head": conv.Geometry(1, 64, 6, (2, 2), stride=2),
        "3x3 of two maps": conv.Geometry(64, 64, 3, (1, 1), maps=2),
        "transposed": conv.Geometry(48, 32, 1, (0, 0), shuffle=2),
    }
    if every:
        layers["3x3"] = conv.Geometry(64, 64, 3, (1, 1))
        layers["3x3, narrow"] = conv.Geometry(32, 32, 3, (1, 1))
        layers["3x3, dilated"] = conv.Geometry(24, 48, 3, (4, 4), dilation=4)
        layers["5x5"] = conv.Geometry(96, 96, 5, (0, 0))
        layers["7x7, strided"] = conv.Geometry(64, 64, 7, (3, 3), stride=2)
        layers["tail"] = conv.Geometry(64, 1, 3, (1, 1), shuffle=2)
    for name, g in layers.items():
        weight = torch.ones(g.outputs * g.shuffle**2, g.inputs * g.maps, g.side, g.side)
        packed = conv.pack(weight, weight[:, 0, 0, 0], g, parts)
        x = torch.zeros(1, 8, 8, g.inputs, dtype=torch.float if g.gathers else dtype)
        options = {
            "beside": x if g.maps > 1 else None,
            "activations": (True, False),
            "dtype": dtype,
        }
        skip = conv.convolve(x, *packed, g, **options).output
        yield name, conv.convolve(x, *packed, g, skip=skip, **options)


def usage(folder, cubin):
    (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
    text = subprocess.check_output([TOOLS.cuobjdump.path, "-res-usage", file], text=True)
    return {key.lower(): int(n) for key, n in re.findall(r"(REG|STACK|LOCAL):(\d+)", text)}


def assemble(folder, ptx, capability):
    (file := Path(folder, "kernel.ptx")).write_text(ptx)
    target = "sm_" + capability.replace(".", "") + "a" * (capability == "9.0")
    ptxas = get_ptxas(int(capability.replace(".", ""))).path
    subprocess.check_call([ptxas, "-arch", target, file, "-o", f"{file}.cubin"])
    return usage(folder, Path(f"{file}.cubin").read_bytes())


def describe(folder, capability, every):
    found = {"finite": assemble(folder, finite.SOURCE, capability)}
    image, model = torch.zeros(1, 1, 16, 16), contract(torch.nn.Identity())
    calls = {
        "prepare": scaling.prepare(image, model),
        "finish": scaling.finish(image, image, model),
    }
    for precision, parts in PARTS.items():
        calls |= {f"{name}, {precision}": call for name, call in launches(parts, every)}
    for name, launch in calls.items():
        for number, tile in enumerate(launch.tiles if every else launch.tiles[:1]):
            kernel = launch.compile(capability, tile)
            found[f"{name}, tile {number}"] = usage(folder, kernel.asm["cubin"]) | {
                "shared": kernel.metadata.shared,
                "products": sorted(set(re.findall(r"\b(wgmma|mma)\.", kernel.asm["ptx"]))),
            }
    shapes = (1, 256, 256, 64), (1, 832, 64), (640,), (4, 8, 64, 64)
    ptx = plugin.compile_for_engine(swin.outline(*shapes), capability).ptx
    entry = ptx[ptx.index(".entry") :].partition(")")[0]
    found["plugin"] = assemble(folder, ptx, capability) | {
        "parameters": re.findall(r"\.param \.(\w+)", entry),
        "paths": ".py" in ptx,
    }
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        print(json.dumps(describe(scratch, sys.argv[1], every="--every" in sys.argv)))
