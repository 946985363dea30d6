"""Groups the nodes that one kernel computes, so that only the last of each group is stored."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from toolkit.compiler.native.graph import Constant, Node, Pointwise, View, in_order

# A longer epilogue is slow to compile, and saves next to nothing more.
MOST_OPERATORS = 128


@dataclass(frozen=True)
class Group:
    """Elementwise operators, in order, and the node that they are the epilogue of, if any."""

    producer: Node | None
    epilogue: tuple[Pointwise, ...]

    @property
    def output(self) -> Node:
        return self.epilogue[-1] if self.epilogue else self.producer  # type: ignore[return-value]


def fuse(output: Node, takes_epilogue: Callable[[Node], bool]) -> list[Group]:
    """A node joins the group that has all its readers. The groups come in order."""
    nodes = in_order(output)
    readers = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            readers[source].append(node)
    # A group goes by its last node.
    last_of: dict[Node, Node] = {}
    producers: dict[Node, Node] = {}
    epilogues: dict[Node, list[Pointwise]] = defaultdict(list)
    for node in reversed(nodes):
        if not node.inputs or isinstance(node, View | Constant):
            continue
        homes = {last_of[r] if isinstance(r, Pointwise) else None for r in readers[node]}
        last = homes.pop() if len(homes) == 1 else None
        if last is None or last.shape != node.shape:
            last = node
        elif isinstance(node, Pointwise):
            last = last if len(epilogues[last]) < MOST_OPERATORS else node
        elif last in producers or not takes_epilogue(node):
            last = node
        last_of[node] = last
        if isinstance(node, Pointwise):
            epilogues[last].append(node)
        else:
            producers[last] = node
    lasts = (node for node in nodes if last_of.get(node) is node)
    return [Group(producers.get(last), tuple(epilogues[last][::-1])) for last in lasts]
