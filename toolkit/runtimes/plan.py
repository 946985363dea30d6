"""Cuts a fixed-size ONNX graph at its Loop nodes into small graphs, and lays out their memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

Arrays = dict[str, NDArray[Any]]

CACHE_LINE = 64
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
LAYER_BYTES = 2**21


@dataclass(frozen=True)
class Piece:
    """A graph and its independent calls, each with input and output arrays.

    `tables` names the inputs that are shared by the calls, which only gather rows from them.
    `multiplies` marks a single call with layers in it, which is worth sharing among threads.
    """

    graph: bytes
    calls: list[tuple[Arrays, Arrays]]
    tables: tuple[str, ...] = ()
    multiplies: bool = False


@dataclass(frozen=True)
class Copy:
    source: NDArray[Any]
    target: NDArray[Any]


class Plan:
    """Fill `input` and take the `steps` in order: `output` then holds what the whole graph gives.

    The graph comes from `export.loops`, so every shape is recorded and no Loop has state.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self._opsets, self._ir_version = model.opset_import, model.ir_version
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._types = {v.name: v for v in (*graph.value_info, *graph.input, *graph.output)}
        # Tensors that live inside another one: its name, and the byte at which they start.
        self._views: dict[str, tuple[str, int]] = {}
        self._buffers: dict[str, NDArray[np.uint8]] = {}
        self._joins: set[str] = set()

        runs = self._cut(graph.node)
        source, result = graph.input[0].name, graph.output[0].name
        reads = [_needs(run) for run in runs]
        kept = {result}.union(*reads)
        writes = [[out for node in run for out in node.output if out in kept] for run in runs]
        self._allocate([{source}, *(r.union(w) for r, w in zip(reads, writes, strict=True))])
        self.input, self.output = self._array(source), self._array(result)
        self.steps: list[Piece | Copy] = []
        for run, outputs in zip(runs, writes, strict=True):
            if run[0].op_type == "Loop":
                self.steps.append(self._loop(run[0]))
            elif run[0].output[0] in self._joins:
                self.steps += self._copies(run[0])
            else:
                piece, inputs = self._extract(run, [], [self._types[name] for name in outputs])
                call = inputs, {name: self._array(name) for name in outputs}
                self.steps.append(Piece(piece, [call], multiplies=any(map(self._is_layer, run))))

    def _is_layer(self, node: NodeProto) -> bool:
        return node.op_type in PRODUCTS and self._bytes(node.output[0]) >= LAYER_BYTES

    def _cut(self, nodes: Sequence[NodeProto]) -> list[list[NodeProto]]:
        """Group nodes into steps. Loops write straight into the Reshape and Concat after them."""
        runs: list[list[NodeProto]] = []
        looped: set[str] = set()
        can_extend = False
        for node in nodes:
            output = node.output[0]
            if node.op_type == "Loop":
                looped.add(output)
            elif _joins_rows(node) and looped.intersection(node.input):
                looped.add(output)
                self._joins.add(output)
                for name, start in self._parts(node):
                    if name in looped:
                        self._views.setdefault(name, (output, start))
            elif can_extend:
                runs[-1].append(node)
                continue
            runs.append([node])
            can_extend = output not in looped
        return runs

    def _parts(self, join: NodeProto) -> list[tuple[str, int]]:
        names = join.input[:1] if join.op_type == "Reshape" else join.input
        sizes = [self._bytes(name) for name in names]
        return [(name, sum(sizes[:i])) for i, name in enumerate(names)]

    def _allocate(self, touched: list[set[str]]) -> None:
        """Give each tensor a buffer, which goes to another after the last step that touches it."""
        hosts = [{self._host(n)[0] for n in names - self._constants.keys()} for names in touched]
        free: list[NDArray[np.uint8]] = []
        for i, names in enumerate(hosts):
            for name in sorted(names - self._buffers.keys()):
                size = self._bytes(name)
                # Tables differ by a few rows, so some slack lets them share.
                fits = [j for j, buffer in enumerate(free) if size <= len(buffer) <= 2 * size]
                self._buffers[name] = free.pop(fits[-1]) if fits else _aligned(size + size // 16)
            free += [self._buffers[name] for name in sorted(names.difference(*hosts[i + 1 :]))]

    def _loop(self, node: NodeProto) -> Piece:
        body = helper.get_node_attr_value(node, "body")
        # The body's first node, and its second input and first output, only say "go on".
        group, rows = body.input[0], body.output[1]
        piece, tables = self._extract(body.node[1:], [group], [rows])
        calls = [
            (tables | {group.name: np.array(i, np.int64)}, {rows.name: target})
            for i, target in enumerate(self._array(node.output[0]))
        ]
        return Piece(piece, calls, tuple(tables))

    def _copies(self, join: NodeProto) -> list[Copy]:
        target = self._array(join.output[0]).reshape(-1).view(np.uint8)
        return [
            Copy(self._array(n).reshape(-1).view(np.uint8), target[at : at + self._bytes(n)])
            for n, at in self._parts(join)
            if self._views.get(n) != (join.output[0], at)
        ]

    def _extract(
        self,
        nodes: Sequence[NodeProto],
        inputs: Sequence[ValueInfoProto],
        outputs: Sequence[ValueInfoProto],
    ) -> tuple[bytes, Arrays]:
        """Make a graph of `nodes`; also return the arrays that it takes beyond `inputs`."""
        needed = sorted(_needs(nodes) - {value.name for value in inputs})
        outer = [name for name in needed if name not in self._constants]
        graph = helper.make_graph(
            nodes,
            "piece",
            [*inputs, *(self._types[name] for name in outer)],
            outputs,
            [self._constants[name] for name in needed if name in self._constants],
        )
        model = helper.make_model(graph, opset_imports=self._opsets, ir_version=self._ir_version)
        return model.SerializeToString(), {name: self._array(name) for name in outer}

    def _host(self, name: str) -> tuple[str, int]:
        start = 0
        while name in self._views:
            name, offset = self._views[name]
            start += offset
        return name, start

    def _array(self, name: str) -> NDArray[Any]:
        if name in self._constants:
            return numpy_helper.to_array(self._constants[name]).copy()
        host, start = self._host(name)
        return np.ndarray(*self._form(name), self._buffers[host], start)

    def _form(self, name: str) -> tuple[list[int], np.dtype[Any]]:
        if name in self._constants:
            shape, kind = list(self._constants[name].dims), self._constants[name].data_type
        else:
            tensor = self._types[name].type.tensor_type
            shape, kind = [side.dim_value for side in tensor.shape.dim], tensor.elem_type
        return shape, helper.tensor_dtype_to_np_dtype(kind)

    def _bytes(self, name: str) -> int:
        shape, dtype = self._form(name)
        return math.prod(shape) * dtype.itemsize


def _needs(nodes: Sequence[NodeProto]) -> set[str]:
    """The tensors that `nodes` and their bodies take from outside."""
    names = {name for node in nodes for name in node.input if name}
    for body in (helper.get_node_attr_value(n, "body") for n in nodes if n.op_type == "Loop"):
        names |= _needs(body.node) - {value.name for value in body.input}
    return names.difference(*(node.output for node in nodes))


def _joins_rows(node: NodeProto) -> bool:
    return node.op_type == "Reshape" or (node.op_type == "Concat" and node.attribute[0].i == 0)


def _aligned(size: int) -> NDArray[np.uint8]:
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size]
