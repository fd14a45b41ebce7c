"""Measure what differential privacy costs a federated model, in accuracy and in fairness."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fl_dp.errors import FlDpError

if TYPE_CHECKING:
    from fl_dp.api import describe, export, report, run, sweep
    from fl_dp.predictor import load_model
    from fl_dp.reporting.runs.results import load_results

__version__ = "0.1.0"
__all__ = [
    "FlDpError",
    "describe",
    "export",
    "load_model",
    "load_results",
    "report",
    "run",
    "sweep",
]

# MLflow reads these when it is imported. Without them it reports usage and fetches a catalogue.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
# Its default of seven retries stalls for minutes on a server that is gone.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")

_MODULE_OF = {
    "run": "api",
    "sweep": "api",
    "report": "api",
    "export": "api",
    "describe": "api",
    "load_model": "predictor",
    "load_results": "reporting.runs.results",
}


def __getattr__(name: str) -> Any:
    """Import a public function when it is first used.

    That keeps `--help` quick, and lets the engines be imported without Hydra or MLflow.
    """
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'fl_dp' has no attribute {name!r}")
    return getattr(import_module(f"fl_dp.{_MODULE_OF[name]}"), name)
