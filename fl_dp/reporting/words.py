"""What a report calls each metric and setting, and how it explains them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath

from fl_dp.config import COMPONENTS
from fl_dp.config.tune import axes_of
from fl_dp.evaluation.metrics import BUILT_IN, Metric, metric_of
from fl_dp.federated.trust import trust_label
from fl_dp.reporting.runs.stored_task import declared_by
from fl_dp.reporting.text import joined, listed, plural
from fl_dp.tracking.params import spell
from fl_dp.tracking.runs import StoredRun

_SETTING_NAMES = {
    "epsilon": "ε",
    "partition": "split among clients",
    "partition.alpha": "Dirichlet α",
    "nodes": "clients",
    "algorithm.rho": "ρ",
    "algorithm.beta": "β",
    "algorithm.participation": "share of clients in a round",
    "algorithm.server_lr": "server's learning rate",
    "model.hidden": "hidden units",
    "privacy.delta": "δ",
    "training.lr": "learning rate",
    "training.l2": "L2 penalty",
    "training.average": "share of rounds averaged",
    "dataset.path": "table",
}
# What each of our own options is called, by its group. Any other goes by its own name.
OPTION_NAMES = {
    "dataset": {
        "acs_income": "ACS Income",
        "adult": "Adult",
        "arrays": "your arrays",
        "census": "Census-Income",
        "diabetes130": "Diabetes 130",
        "dutch": "Dutch census",
        "heart": "Heart Disease",
        "huggingface": "Hugging Face",
        "images": "your images",
        "loan": "Loan",
        "location": "Location-30",
        "mnist": "MNIST",
        "purchase": "Purchase-100",
        "purchase_synthetic": "a stand-in for Purchase-100",
        "school": "London schools",
        "stroke": "International Stroke Trial",
        "table": "your table",
        "tcga_brca": "TCGA-BRCA",
    },
    "encoder": {
        "auto": "default encoder",
        "hashed": "hashed words",
        "pretrained": "pretrained encoder",
        "tokens": "text as tokens",
    },
    "partition": {
        "column": "the data's own sites",
        "dirichlet": "skewed classes",
        "dirichlet_mix": "skewed classes in equal sizes",
        "group": "skewed groups",
        "iid": "IID clients",
        "quantity": "unequal sizes",
    },
    "mechanism": {
        "client_level": "client-level DP",
        "clip_only": "clipping only",
        "dpsgd": "DP-SGD",
        "dpsgd_flamby": "FLamby's DP-SGD",
        "input": "input perturbation",
        "none": "no DP",
        "objective": "objective perturbation",
        "output": "output perturbation",
        "output_paper": "output perturbation as published",
    },
    "model": {
        "additive": "additive model",
        "cnn": "CNN",
        "custom": "custom model",
        "logistic": "linear model",
        "mlp": "MLP",
        "svm": "linear SVM",
        "trees": "boosted trees",
    },
    "algorithm": {
        "fairfed": "FairFed",
        "fedadam": "FedAdam",
        "fedavg": "FedAvg",
        "fedavgm": "FedAvgM",
        "fedprox": "FedProx",
        "finetune": "FedAvg with fine-tuning",
        "local": "each client alone",
        "mr_mtl": "MR-MTL",
        "newton": "Newton's method",
        "reweigh": "reweighing",
        "scaffold": "SCAFFOLD",
    },
    "constraint": {
        "none": "no constraint",
        "odds": "equalised-odds constraint",
        "parity": "parity constraint",
    },
    "decision": {
        "argmax": "likeliest class",
        "f1": "threshold for F1",
        "odds": "thresholds for equalised odds",
        "parity": "thresholds for parity",
    },
    "audit": {"canary": "canary audit", "membership": "membership audit", "none": "no audit"},
    "metrics": {"standard": "standard metrics"},
    "tune": {"grid": "tuned", "none": "not tuned"},
    "privacy.composition": {"basic": "basic composition", "tight": "tight composition"},
    "calibration": {"auto": "recalibrated", "none": "not recalibrated"},
}
PRIVACY_TERMS = {
    "DP": "Differential privacy: added noise limits what the results reveal about any one person "
    "or row.",
    "ε": "The budget of that privacy. A smaller ε is more private, and needs more noise.",
}
TRUSTS = {
    "local": "Each client adds its own noise, and so need not trust anyone.",
    "secure_sum": "The clients share the noise, and the server sees only their messages' sum.",
    "server": "A trusted server adds the noise, and so sees the clients' messages without it.",
}
_PATTERN = re.compile(r"[*?[]")  # what makes a path match several files
_declared: ContextVar[tuple[Metric, ...]] = ContextVar("declared", default=())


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


def value_name(key: str, text: str) -> str:
    """Return what a reader calls one value of a setting, such as "FedAvg" for "fedavg"."""
    if key == "trust":
        return trust_label(text)
    if key == "dataset.path":
        return _table_name(text)
    if key == "method":
        return _method_name(text)
    if key == "tune.space" and text.endswith("}"):
        return _search(text)
    if key == "model.hidden":
        return text.strip("[]").replace(",", " then ") or "none"
    if key == "dataset.protected" and text.startswith('["'):
        return listed(json.loads(text))
    if key.startswith(("dataset.", "partition.")):  # the user's own words
        return text
    plain = {"true": "yes", "false": "no"}.get(text, text.replace("_", " "))
    return OPTION_NAMES.get(key, {}).get(text, plain)


def _method_name(name: str) -> str:
    """Put a method's name in words, if it is only the list of its settings. Others stay."""
    pairs = [word.partition("=") for word in name.split()]
    if not all(key and text for key, _, text in pairs):
        return name
    full_keys = {key.rpartition(".")[2]: key for key in _SETTING_NAMES}  # such a name shortens them
    return title({full_keys.get(key, key): text for key, _, text in pairs})


def _search(text: str) -> str:
    """Put the values that tuning tries in words, as in "learning rate 0.1 or 0.3"."""
    phrases = [
        f"{name_of(key)} {listed([value_name(key, spell(value)) for value in values], 'or')}"
        for key, values in axes_of(json.loads(text)).items()
    ]
    return listed(phrases) or "the usual values"


def _table_name(path: str) -> str:
    """Name a table by its file, or by the folder in which a pattern finds a file for each site."""
    if not _PATTERN.search(path):
        return PurePath(path).name
    folders = [part for part in PurePath(path).parts if not _PATTERN.search(part)]
    return f"the tables in {folders[-1]}" if folders else "the sites' tables"


def title(settings: Mapping[str, str]) -> str:
    """Write settings as a title, such as "FedProx, Dirichlet α = 0.1, ε = 1"."""
    phrases = (_phrase(key, text, settings) for key, text in settings.items())
    return joined(*dict.fromkeys(phrases))


def _phrase(key: str, text: str, settings: Mapping[str, str]) -> str:
    """Put one of a title's settings in words. It is empty if another of them says as much."""
    if (key, text) == ("epsilon", "inf"):
        return "no DP"
    if key == "nodes" and text.isdigit():
        is_iid = settings.get("partition") == "iid" and text != "1"
        return plural(int(text), "IID client" if is_iid else "client")
    if key == "rounds" and text.isdigit():
        return plural(int(text), "round")
    if key == "dataset.client_column" and settings.get("partition.column") == text:
        return ""
    if key == "tune.space":
        return f"trying {value_name(key, text)}"
    if key == "dataset.protected":
        return f"groups by {value_name(key, text)}"
    if key == "partition.column":
        return f"a client for each {text.replace('_', ' ')}"
    if key == "partition":
        said_by = {
            "dirichlet": "partition.alpha",
            "column": "partition.column",
            "iid": "nodes",
        }.get(text)
        if said_by in settings or settings.get("nodes") == "1":
            return ""
    if key in (*COMPONENTS, "method", "dataset.path") or text in OPTION_NAMES.get(key, ()):
        return value_name(key, text)
    return f"{name_of(key)} = {value_name(key, text)}"
