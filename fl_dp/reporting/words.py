"""What a report calls each metric and setting, and how it explains them."""

from collections.abc import Mapping

from fl_dp.config import COMPONENTS
from fl_dp.reporting.text import joined, plural

EPSILON = "privacy/epsilon"
ODDS, PARITY = "fairness/equalized_odds_difference", "fairness/demographic_parity_difference"

NAMES = {
    "epsilon": "ε",
    "partition.alpha": "α",
    "nodes": "clients",
    "privacy.delta": "δ",
    EPSILON: "ε spent",
    "privacy/epsilon_with_tuning": "ε with tuning",
    "f1": "F1",
    "roc_auc": "AUC",
    "clients/accuracy_min": "lowest client accuracy",
    "clients/accuracy_mean": "mean client accuracy",
    "local/accuracy_mean": "mean local accuracy",
    "fairness/dfba": "DFBA",
    "fairness/gei": "GEI",
    ODDS: "equalised-odds difference",
    PARITY: "demographic-parity difference",
    "audit/auc": "membership AUC",
    "audit/tpr_at_1pct_fpr": "members found at 1% false positives",
    "audit/reference_tpr_at_1pct_fpr": "members found with reference models",
    "audit/noise_ratio": "noise, measured over planned",
    "audit/pull_ratio": "a row's pull, measured over planned",
    "audit/epsilon_lower": "audited lower bound on ε",
}
_BETTER, _FAIRER, _SAFER = "Higher is better.", "Lower is fairer.", "Lower is more private."
MEANINGS = {
    EPSILON: f"The budget that the whole run used, at the client that used most. {_SAFER}",
    "privacy/epsilon_with_tuning": f"The same, with the tuning trials counted. {_SAFER}",
    "accuracy": f"The share of right predictions. {_BETTER}",
    "balanced_accuracy": f"The mean of the classes' recalls. {_BETTER}",
    "roc_auc": f"The chance that a positive row scores above a negative one. {_BETTER}",
    "average_precision": f"The area under the curve of precision against recall. {_BETTER}",
    "f1": f"The harmonic mean of precision and recall. {_BETTER}",
    "precision": f"The share of the predicted positives that are positive. {_BETTER}",
    "recall": f"The share of the positives that are found. {_BETTER}",
    "loss": "The mean cross-entropy, or for an SVM its hinge loss. Lower is better.",
    "clients/accuracy_min": f"The accuracy at the client that is served worst. {_BETTER}",
    "clients/accuracy_mean": f"The unweighted mean of the clients' accuracies. {_BETTER}",
    "local/accuracy_mean": f"The mean accuracy of the models that the clients sent. {_BETTER}",
    ODDS: f"The largest gap between groups in the true- or the false-positive rate. {_FAIRER}",
    PARITY: f"The largest gap between groups in the share predicted positive. {_FAIRER}",
    "fairness/dfba": f"Bias amplification: the predictions' disparity less the labels'. {_FAIRER}",
    "fairness/gei": f"The generalised entropy index: how unequally rows benefit. {_FAIRER}",
    "fairness/eor": "A group's recall of the favourable class over the privileged's. 1 is fair.",
    "fairness/tpr": "The share of a group's positives that are found. Equal is fair.",
    "fairness/fpr": "The share of a group's negatives that are called positive. Equal is fair.",
    "fairness/selection_rate": "The share of a group that is predicted positive. Equal is fair.",
    "fairness/accuracy": "The accuracy within a group. Equal is fair.",
    "fairness/roc_auc": "The AUC within a group. Equal is fair.",
    "audit/auc": f"How well an attack tells training rows from others; 0.5 is chance. {_SAFER}",
    "audit/tpr_at_1pct_fpr": f"The training rows that an attack finds; 0.01 is chance. {_SAFER}",
    "audit/reference_tpr_at_1pct_fpr": f"The same, for an attack with models of its own. {_SAFER}",
    "audit/epsilon_lower": "The least ε that an attack proved. It must stay below the claimed ε.",
    "audit/noise_ratio": "The noise that was found, over the noise that was accounted. 1 is right.",
    "audit/pull_ratio": "A planted row's effect, over the clip norm. It must not be above 1.",
}
_AMBIGUOUS = ("none", "parity", "odds", "local", "group", "grid", "tuned")  # as options' names


def name_of(key: str) -> str:
    """The readable name of a metric or a setting. Any other text stays as it is."""
    if key in NAMES or " " in key:
        return NAMES.get(key, key)
    family, _, group = key.removeprefix("fairness/").partition("/")
    if key.startswith("fairness/") and group:
        short = family.upper() if len(family) == 3 else name_of(family)
        return f"{short}, {group}"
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
        elif (key, text) == ("partition", "iid"):
            words.append("IID")
        elif (key, text) == ("partition", "dirichlet") and "partition.alpha" in settings:
            continue  # its α says that it is a Dirichlet partition
        elif key == "method" or (key in COMPONENTS and text not in _AMBIGUOUS):
            words.append(text)
        else:
            words.append(f"{name_of(key)} = {text}")
    return joined(*words)
