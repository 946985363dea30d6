"""Figures from Tables 1, 2, 3 and 5 of the WaveletDFDS-Net paper (Electronics 2024, 13, 1906)."""

import inspect
from dataclasses import dataclass
from typing import Any

from toolkit.networks.waveletdfds import WaveletDFDSNet
from toolkit.spec import Spec

SIZE = (512, 512)


@dataclass(frozen=True)
class Published:
    arguments: dict[str, Any]
    parameters_m: float
    flops_g: float
    latency_ms: float
    memory_mb: float
    hardware: str = "NVIDIA RTX 2080 Ti, PyTorch 1.8.1"


WAVELETDFDS = (
    Published({}, 0.97, 43.98, 156.4, 1699),
    Published({"nc": 1, "nt": 1}, 0.60, 29.40, 80, 930),
    Published({"nc": 1, "nt": 2}, 0.75, 29.45, 150, 1555),
    Published({"nc": 1, "nt": 4}, 1.05, 29.55, 310, 2805),
    Published({"nc": 2, "nt": 4}, 1.27, 44.08, 310, 2949),
    Published({"nc": 0}, 0.42, 7.67, 150, 1411),
    Published({"nt": 0}, 0.56, 36.63, 200, 353),
    Published({"dwt": False}, 0.97, 175.02, 1880, 6787),
)


def published_for(spec: Spec, size: tuple[int, int]) -> Published | None:
    """The paper's row for this very network and size, if it has one."""
    if spec.network != "waveletdfds" or size != SIZE:
        return None
    defaults = {n: p.default for n, p in inspect.signature(WaveletDFDSNet).parameters.items()}
    ours = defaults | spec.arguments
    return next((row for row in WAVELETDFDS if defaults | row.arguments == ours), None)
