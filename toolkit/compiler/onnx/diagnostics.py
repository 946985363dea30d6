"""Finds the module and the line of the user's code that an export failed at."""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import fx, nn

import toolkit

LIBRARIES = tuple(str(Path(package.__path__[0])) + "/" for package in (torch, toolkit))
FRAME = re.compile(r'File "(.+)", line (\d+), in (\w+)\n +(.*)')


def causes(error: BaseException) -> Iterator[BaseException]:
    cause: BaseException | None = error
    while cause is not None:
        yield cause
        cause = cause.__cause__


def locate(error: BaseException, network: nn.Module) -> str:
    """Such as " in body.2 (Block), net.py line 14: `y = f(x)`", or nothing if it is not known."""
    paths = {id(module): path for path, module in network.named_modules()}
    found = ""
    for cause in causes(error):
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        in_network = any(id(frame.f_locals.get("self")) in paths for frame in frames)
        part = type(network).__name__
        for frame, summary in zip(frames, traceback.extract_tb(cause.__traceback__), strict=True):
            owner, node = frame.f_locals.get("self"), frame.f_locals.get("node")
            if id(owner) in paths:
                part = _named(paths[id(owner)], type(owner).__name__)
            if isinstance(node, fx.Node):  # Traced, but ONNX has no such operator.
                found = _of_node(node) or found
            elif in_network and _is_users(summary.filename):
                found = _place(part, summary.filename, summary.lineno, summary.line)
    return found


def _place(part: str, file: str, number: object, text: str | None) -> str:
    return f" in {part}, {Path(file).name} line {number}" + (f": `{text.strip()}`" if text else "")


def _of_node(node: fx.Node) -> str:
    frames = [f for f in FRAME.findall(node.meta.get("stack_trace") or "") if _is_users(f[0])]
    if not frames or not (stack := node.meta.get("nn_module_stack")):
        return ""
    (path, kind), (file, number, _, text) = list(stack.values())[-1], frames[-1]
    part = _named(path.partition("network")[2].lstrip("."), kind.rpartition(".")[2])
    return _place(part, file, number, text)


def _named(path: str, kind: str) -> str:
    return f"{path} ({kind})" if path else kind


def _is_users(file: str) -> bool:
    return not file.startswith((*LIBRARIES, "<"))
