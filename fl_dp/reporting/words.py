"""What a report calls each metric and setting, and how it explains them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from fl_dp.config import COMPONENTS
from fl_dp.evaluation.metrics import BUILT_IN, Metric, metric_of
from fl_dp.federated.trust import trust_label
from fl_dp.reporting.runs.stored_task import declared_by
from fl_dp.reporting.text import joined, plural
from fl_dp.tracking.runs import StoredRun

_SETTING_NAMES = {
    "epsilon": "ε",
    "partition.alpha": "Dirichlet α",
    "nodes": "clients",
    "privacy.delta": "δ",
}
_declared: ContextVar[tuple[Metric, ...]] = ContextVar("declared", default=())
# In a title, these values would be unclear without the name of their setting.
_AMBIGUOUS = ("none", "parity", "odds", "local", "group", "grid", "tuned")


@contextmanager
def metrics_declared_by(runs: Iterable[StoredRun]) -> Iterator[None]:
    """Let this module name and explain the runs' custom metrics, within the `with` block."""
    distinct = dict.fromkeys(metric for run in runs for metric in declared_by(run))
    token = _declared.set(tuple(distinct))
    try:
        yield
    finally:
        _declared.reset(token)


def known_metrics() -> dict[str, Metric]:
    """Return the built-in metrics and the declared ones, by name."""
    return {metric.name: metric for metric in (*BUILT_IN, *_declared.get())}


def metrics_in(figure: str) -> list[str]:
    """Name the metrics that one of the standard figures draws, such as "utility"."""
    return [name for name, metric in known_metrics().items() if metric.figure == figure]


def about(key: str) -> Metric:
    """Return the metric that a logged name stands for."""
    return metric_of(key, _declared.get())


def name_of(key: str) -> str:
    """Return the readable name of a metric or a setting. Any other text stays as it is."""
    if key in _SETTING_NAMES or " " in key:
        return _SETTING_NAMES.get(key, key)
    if "/at_" in key and not key.startswith("validation/"):
        return f"{about(key).label} at {key.rpartition('/at_')[2]}"
    if key.startswith(("fairness/", "calibration/")) and key.count("/") > 1:
        return f"{about(key).label}, {key.split('/', 2)[2]}"
    if key in known_metrics():
        return about(key).label
    section, _, name = key.partition(".")
    words = name if section in ("dataset", "training", "privacy") and name else key
    return words.replace("_", " ").replace(".", " ").replace("/", " ").strip()


def title(settings: Mapping[str, str]) -> str:
    """Write settings as a title, such as "fedprox, α = 0.1, ε = 1"."""
    words = []
    for key, text in settings.items():
        if key == "epsilon" and text == "inf":
            words.append("no DP")
        elif key == "nodes":
            words.append(plural(int(text), "client"))
        elif key == "trust":
            words.append(trust_label(text))
        elif (key, text) == ("partition", "iid"):
            words.append("" if settings.get("nodes") == "1" else "IID clients")
        elif (key, text) == ("partition", "dirichlet") and "partition.alpha" in settings:
            continue  # it is named with its α
        elif key == "partition.alpha":
            words.append(f"Dirichlet α = {text}")
        elif key == "method" or (key in COMPONENTS and text not in _AMBIGUOUS):
            words.append(text)
        else:
            words.append(f"{name_of(key)} = {text}")
    return joined(*words)
