"""Where a graph is to run."""

from dataclasses import dataclass

from toolkit.spec import Shape

# Below this, starting each layer on each core costs more than the groups gain.
MIN_GROUPED_PIXELS = 96 * 96


@dataclass(frozen=True)
class Target:
    """`runtime` is None where it is not at hand, and `device` too for a file that runs anywhere.

    `for_cpu` allows the rewrites that suit only a CPU.
    """

    runtime: str | None
    device: str | None
    for_cpu: bool

    @staticmethod
    def at(shape: Shape, runtime: str, device: str) -> "Target":
        return Target(
            runtime, device, device == "cpu" and shape[2] * shape[3] >= MIN_GROUPED_PIXELS
        )
