"""Where a graph is to run."""

from dataclasses import dataclass

from toolkit.models import Kind
from toolkit.spec import Shape

# Below this, starting each layer on each core costs more than the groups gain.
MIN_GROUPED_PIXELS = 96 * 96


@dataclass(frozen=True)
class Target:
    """`runtime` is None where it is not at hand, and `device` too for a file that runs anywhere.

    `for_cpu` allows the rewrites that suit only a CPU. `as_graph` asks for an ONNX graph, even
    where the runtime would load something else.
    """

    runtime: str | None
    device: str | None
    for_cpu: bool
    as_graph: bool = False

    @property
    def product(self) -> Kind:
        kinds: dict[str | None, Kind] = {"torch": "module", "tensorrt": "engine"}
        return "onnx" if self.as_graph else kinds.get(self.runtime, "onnx")

    @staticmethod
    def at(shape: Shape, runtime: str, device: str) -> "Target":
        return Target(
            runtime, device, device == "cpu" and shape[2] * shape[3] >= MIN_GROUPED_PIXELS
        )
