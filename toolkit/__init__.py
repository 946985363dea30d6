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
    from toolkit.bench.benchmark import benchmark
    from toolkit.bench.output import write_results
    from toolkit.bench.regressions import compare_results
    from toolkit.bench.report.making import report
    from toolkit.bench.reproduce import run_suites
    from toolkit.bench.results import read_results
    from toolkit.denoiser import Denoiser, load
    from toolkit.environment import doctor
    from toolkit.evaluation import evaluate
    from toolkit.exporting import export_model
    from toolkit.images.image import Image, read, write
    from toolkit.models import list_models
    from toolkit.series import denoise
    from toolkit.simulating import simulate
    from toolkit.train.loop import train_model
    from toolkit.verification import verify

__version__ = "0.1.0"
DEFAULT_MODEL = "ct-dfds"
GENERAL_MODEL = "general"

# Both runtimes report usage unless they are stopped before they load. OpenVINO has no switch, but
# uses a stub when its telemetry package cannot be imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

_HOMES = {
    "Denoiser": "denoiser",
    "Image": "images.image",
    "benchmark": "bench.benchmark",
    "compare_results": "bench.regressions",
    "denoise": "series",
    "doctor": "environment",
    "evaluate": "evaluation",
    "export_model": "exporting",
    "list_models": "models",
    "load": "denoiser",
    "read": "images.image",
    "read_results": "bench.results",
    "report": "bench.report.making",
    "run_suites": "bench.reproduce",
    "simulate": "simulating",
    "train_model": "train.loop",
    "verify": "verification",
    "write": "images.image",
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
