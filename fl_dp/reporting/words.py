"""What a report calls each metric and setting, and how it explains them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from fl_dp.config import COMPONENTS
from fl_dp.evaluation.metrics import BUILT_IN, Metric, metric_of
from fl_dp.federated.trust import trust_label
from fl_dp.reporting.text import joined, plural
from fl_dp.tracking.runs import METRICS_TAG, StoredRun

_SETTINGS = {
    "epsilon": "ε",
    "partition.alpha": "Dirichlet α",
    "nodes": "clients",
    "privacy.delta": "δ",
}
_declared: ContextVar[tuple[Metric, ...]] = ContextVar("declared", default=())
_AMBIGUOUS = ("none", "parity", "odds", "local", "group", "grid", "tuned")  # as options' names


@contextmanager
def metrics_declared_by(runs: Iterable[StoredRun]) -> Iterator[None]:
    """While a report is made, the metrics that these runs' evaluators declared are known too."""
    tags = dict.fromkeys(run.tags.get(METRICS_TAG, "[]") for run in runs)
    token = _declared.set(tuple(Metric(**each) for tag in tags for each in json.loads(tag)))
    try:
        yield
    finally:
        _declared.reset(token)


def known_metrics() -> dict[str, Metric]:
    return {metric.name: metric for metric in (*BUILT_IN, *_declared.get())}


def about(key: str) -> Metric:
    return metric_of(key, _declared.get())


def name_of(key: str) -> str:
    """The readable name of a metric or a setting. Any other text stays as it is."""
    if key in _SETTINGS or " " in key:
        return _SETTINGS.get(key, key)
    if "/at_" in key and not key.startswith("validation/"):
        return f"{about(key).label} at {key.rpartition('/at_')[2]}"
    if key.startswith(("fairness/", "calibration/")) and key.count("/") > 1:
        return f"{about(key).label}, {key.split('/', 2)[2]}"
    if key in known_metrics():
        return about(key).label
    section, _, name = key.partition(".")
    own = name if section in ("dataset", "training", "privacy") and name else key
    return own.replace("_", " ").replace(".", " ").replace("/", " ").strip()


def title(settings: Mapping[str, str]) -> str:
    """Settings as a title, such as "fedprox, α = 0.1, ε = 1"."""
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
