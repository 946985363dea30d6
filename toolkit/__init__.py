"""Export, verify, run and benchmark medical image denoisers.

Names are imported on first use, so that `import toolkit` loads neither torch nor a runtime.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from toolkit.errors import (
    IncompleteError,
    ToolkitError,
    ToolkitWarning,
    UnavailableError,
    VerificationError,
)

if TYPE_CHECKING:
    from toolkit.api.denoise import denoise
    from toolkit.api.doctor import doctor
    from toolkit.api.evaluate import evaluate
    from toolkit.api.export import export_model
    from toolkit.api.read_write import Image, read, write
    from toolkit.api.simulate import simulate
    from toolkit.api.verify import verify
    from toolkit.bench.benchmark import benchmark
    from toolkit.bench.output import write_results
    from toolkit.bench.papers.reproduce import run_suites
    from toolkit.bench.regressions import compare_results
    from toolkit.bench.results import read_results
    from toolkit.inference.denoiser import Denoiser, load
    from toolkit.models import list_models
    from toolkit.reporting.measurement import report
    from toolkit.train.loop import train_model

__version__ = "0.1.0"
DEFAULT_MODEL = "ct-dfds"
GENERAL_MODEL = "general"

# Both runtimes report usage unless they are stopped before they load. OpenVINO has no switch, but
# uses a stub when its telemetry package cannot be imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

_HOMES = {
    "Denoiser": "inference.denoiser",
    "Image": "api.read_write",
    "benchmark": "bench.benchmark",
    "compare_results": "bench.regressions",
    "denoise": "api.denoise",
    "doctor": "api.doctor",
    "evaluate": "api.evaluate",
    "export_model": "api.export",
    "list_models": "models",
    "load": "inference.denoiser",
    "read": "api.read_write",
    "read_results": "bench.results",
    "report": "reporting.measurement",
    "run_suites": "bench.papers.reproduce",
    "simulate": "api.simulate",
    "train_model": "train.loop",
    "verify": "api.verify",
    "write": "api.read_write",
    "write_results": "bench.output",
}

__all__ = [
    "Denoiser",
    "Image",
    "IncompleteError",
    "ToolkitError",
    "ToolkitWarning",
    "UnavailableError",
    "VerificationError",
    "benchmark",
    "compare_results",
    "denoise",
    "doctor",
    "evaluate",
    "export_model",
    "list_models",
    "load",
    "read",
    "read_results",
    "report",
    "run_suites",
    "simulate",
    "train_model",
    "verify",
    "write",
    "write_results",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"toolkit.{_HOMES[name]}"), name)
