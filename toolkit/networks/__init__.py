"""The table of networks. A network is imported, and torch with it, only when it is built."""

import pkgutil
from typing import TYPE_CHECKING, Any

from toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from torch import nn

NETWORKS = {
    "waveletdfds": "toolkit.networks.waveletdfds:WaveletDFDSNet",
}


def build(name: str, arguments: dict[str, Any]) -> "nn.Module":
    """Construct the network `name` with random weights."""
    if name not in NETWORKS:
        raise ToolkitError(f"There is no network {name!r}.\nChoose from: {', '.join(NETWORKS)}.")
    try:
        network: nn.Module = pkgutil.resolve_name(NETWORKS[name])(**arguments)
    except (TypeError, ValueError) as error:
        raise ToolkitError(
            f"Cannot build {name} with {arguments}: {error}.\nSee docs/networks.md for its options."
        ) from error
    return network
