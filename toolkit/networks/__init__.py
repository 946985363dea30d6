"""The table of networks. A network is imported, and torch with it, only when it is built."""

import pkgutil
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Entry:
    """`place` is a file of this package and a class in it, which gets `defaults`."""

    place: str
    summary: str
    defaults: dict[str, Any] = field(default_factory=dict)


NETWORKS = {
    "waveletdfds": Entry("waveletdfds:WaveletDFDSNet", "WaveletDFDS-Net, from its paper"),
    "fastnet": Entry("fastnet:FastNet", "A small U-Net that never works at full resolution"),
    "dwr": Entry("dwr:DWRNet", "The DWR + attention network, a reconstruction"),
    "redcnn": Entry("redcnn:REDCNN", "RED-CNN"),
    "mapnn": Entry("mapnn:MAPNN", "MAP-NN"),
    "qae": Entry("qae:QAE", "The quadratic autoencoder"),
    "edcnn": Entry("edcnn:EDCNN", "EDCNN"),
    "transct": Entry("transct:TransCT", "TransCT, not compared with its own code's output"),
    "ctformer": Entry("ctformer:CTformer", "CTformer, with its tiling"),
    "dncnn": Entry("dncnn:DnCNN", "DnCNN"),
    "rescnn": Entry("dncnn:DnCNN", "ResCNN, approximated by a DnCNN of depth 17"),
    "mmd": Entry("dncnn:DnCNN", "MMD, approximated by a DnCNN of depth 20", {"depth": 20}),
    "dran": Entry("dran:DRAN", "DRAN"),
    "cae": Entry("cae:CAE", "A convolutional autoencoder, an approximation"),
    "dae": Entry("dae:DAE", "A denoising autoencoder, an approximation"),
    "cnn10": Entry("cnn10:CNN10", "ldct-benchmark's CNN-10"),
    "wganvgg": Entry("wganvgg:WGANVGG", "ldct-benchmark's WGAN-VGG"),
    "resnet": Entry("resnet:ResNet", "ldct-benchmark's ResNet"),
    "dugan": Entry("redcnn:REDCNN", "ldct-benchmark's DU-GAN, a RED-CNN", {"last_relu": False}),
    "transct-ldct": Entry("transct_ldct:TransCTLDCT", "ldct-benchmark's TransCT, for 512x512"),
}
BASELINES = {
    "bm3d": Entry("baselines.bm3d:BM3D", "BM3D"),
    "ksvd": Entry("baselines.ksvd:KSVD", "K-SVD"),
}
"""Methods without weights, which run on a CPU and cannot be exported."""


def constructor(name: str, table: dict[str, Entry] = NETWORKS) -> Any:
    if name not in table:
        raise ToolkitError(f"There is no network {name!r}.\nChoose from: {', '.join(table)}.")
    return pkgutil.resolve_name(f"{__name__}.{table[name].place}")


def build(name: str, arguments: dict[str, Any], table: dict[str, Entry] = NETWORKS) -> "nn.Module":
    """Construct the network `name` with random weights."""
    from toolkit.networks.layers import check_size

    make = constructor(name, table)
    arguments_used = table[name].defaults | arguments
    try:
        check_size(make, arguments_used)
        network: nn.Module = make(**arguments_used)
    except (TypeError, ValueError) as error:
        raise ToolkitError(
            f"Cannot build {name} with {arguments}: {error}.\nSee docs/networks.md for its options."
        ) from error
    return network
