"""What each metric is called, what it means, and which way it gets better."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from fl_dp.errors import FlDpError, require


@dataclass(frozen=True)
class Metric:
    name: str  # as it is logged; also of a family such as fairness/tpr, which has /GROUP added
    label: str  # for tables and figures
    better: Literal["higher", "lower"] | None = None  # None for one that ranks nothing
    meaning: str = ""
    limits: tuple[float, float] = -math.inf, math.inf

    def __post_init__(self) -> None:
        valid = self.better in ("higher", "lower", None)
        require(valid, f"Metric({self.name!r}).better", self.better, 'give "higher" or "lower".')

    def require_direction(self, setting: str) -> "Metric":
        if not self.better:
            raise FlDpError(
                f"{setting}: {self.name} does not say whether higher or lower is better, so "
                "nothing can be ranked by it. For a metric of your own, add a Metric with `better` "
                "to its evaluator's `declared`."
            )
        return self

    def badness(self, value: float) -> float:
        """The value as one to minimise. An undefined value is the worst."""
        sign = 1 if self.require_direction("ranking").better == "lower" else -1
        return math.inf if math.isnan(value) else sign * value


_SHARE, _SIZE = (0.0, 1.0), (0.0, math.inf)


def _utility(name: str, meaning: str, label: str = "") -> Metric:
    label = label or name.replace("_", " ")
    return Metric(name, label, "higher", f"{meaning} Higher is better.", _SHARE)


def _gap(name: str, label: str, meaning: str, limits: tuple[float, float] = _SHARE) -> Metric:
    return Metric(f"fairness/{name}", label, "lower", f"{meaning} Lower is fairer.", limits)


def _by_group(
    name: str, label: str, meaning: str, better: Literal["higher", "lower"] | None = "higher"
) -> Metric:
    return Metric(f"fairness/{name}", label, better, f"{meaning} Equal is fair.", _SHARE)


def _leak(name: str, label: str, meaning: str, limits: tuple[float, float] = _SHARE) -> Metric:
    return Metric(name, label, "lower", f"{meaning} Lower is more private.", limits)


EPSILON, ACCURACY, F1, AUC, LOSS = "privacy/epsilon", "accuracy", "f1", "roc_auc", "loss"
ODDS, PARITY = "fairness/equalized_odds_difference", "fairness/demographic_parity_difference"

# fmt: off
BUILT_IN = (
    _leak(EPSILON, "ε spent",
          "The privacy budget that the whole run used, at the client that used the most.", _SIZE),
    _leak("privacy/epsilon_with_tuning", "ε with tuning",
          "The budget used, when the tuning trials are counted too.", _SIZE),
    Metric("communication/exchanges", "exchanges", "lower",
           "How often the server had to wait for the clients' answers.", _SIZE),
    Metric("communication/bytes", "bytes sent", "lower",
           "What the server and all the clients would send each other.", _SIZE),
    _utility(ACCURACY, "The share of right predictions."),
    _utility("balanced_accuracy", "The mean of the classes' recalls."),
    _utility(AUC, "The chance that a positive row scores above a negative one.", "AUC"),
    _utility("macro_roc_auc", "The mean of each class's AUC against the rest.", "mean AUC"),
    _utility("c_index", "The chance that the row whose event came first had the higher risk.",
             "C-index"),
    Metric("mse", "MSE", "lower", "The mean squared error. Lower is better.", _SIZE),
    Metric("mae", "MAE", "lower", "The mean absolute error. Lower is better.", _SIZE),
    Metric("r2", "R²", "higher", "The share of the variance that is explained. Higher is better.",
           (-math.inf, 1.0)),
    Metric("brier", "Brier score", "lower",
           "The mean squared error of the predicted risks. Lower is better.", _SIZE),
    Metric("calibration/mean_error", "mean error", None,
           "The mean prediction minus the mean outcome. At 0 it is right on average."),
    Metric("calibration/slope", "calibration slope", None,
           "It should be 1. Below 1 the predictions are too extreme, and above 1 too alike."),
    _utility("average_precision", "The area under the curve of precision against recall."),
    _utility(F1, "The harmonic mean of precision and recall.", "F1"),
    _utility("precision", "The share of the predicted positives that are positive."),
    _utility("recall", "The share of the positives that are found."),
    Metric(LOSS, "loss", "lower",
           "The mean of the loss that training lowers. Lower is better.", _SIZE),
    _utility("clients/accuracy_min", "The accuracy at the client that is served worst.",
             "lowest client accuracy"),
    _utility("clients/accuracy_mean", "The unweighted mean of the clients' accuracies.",
             "mean client accuracy"),
    _utility("local/accuracy_mean", "The mean accuracy of the models that the clients sent.",
             "mean local accuracy"),
    _gap("equalized_odds_difference", "equalised-odds difference",
         "The largest gap between groups in the true- or the false-positive rate."),
    _gap("demographic_parity_difference", "demographic-parity difference",
         "The largest gap between groups in the share predicted positive."),
    _gap("dfba", "bias amplification (DFBA)",
         "Differential-fairness bias amplification: how much more the groups differ in the "
         "predictions than in the true labels, as a log ratio.",
         (-math.inf, math.inf)),
    _gap("gei", "inequality index (GEI)",
         "The generalised entropy index: how unevenly the model's errors favour or harm rows.",
         _SIZE),
    Metric("fairness/eor", "equal-opportunity ratio (EOR)", None,
           "Of the rows that truly have the favourable class, the share that is given it, in a "
           "group and divided by that in the privileged group. 1 is fair.", _SIZE),
    _by_group("tpr", "true-positive rate", "The share of a group's positives that are found."),
    _by_group("fpr", "false-positive rate",
              "The share of a group's negatives that are called positive.", "lower"),
    _by_group("selection_rate", "selection rate",
              "The share of a group that is predicted positive.", None),
    _by_group("accuracy", "accuracy", "The accuracy within a group."),
    _by_group("roc_auc", "AUC", "The AUC within a group."),
    _by_group("c_index", "C-index", "The C-index within a group."),
    Metric("fairness/mse", "MSE", "lower", "The MSE within a group. Equal is fair.", _SIZE),
    Metric("fairness/mae", "MAE", "lower", "The MAE within a group. Equal is fair.", _SIZE),
    _gap("mae_difference", "MAE difference", "The largest gap between groups in the MAE.", _SIZE),
    _leak("audit/auc", "membership AUC",
          "How well an attack tells training rows from others; 0.5 is chance."),
    _leak("audit/reference_auc", "membership AUC with reference models",
          "The same AUC, for an attack with models of its own."),
    _leak("audit/tpr_at_1pct_fpr", "members found at 1% false positives",
          "The training rows that an attack finds; 0.01 is chance."),
    _leak("audit/reference_tpr_at_1pct_fpr", "members found with reference models",
          "The same, for an attack with models of its own."),
    Metric("audit/epsilon_lower", "audited lower bound on ε", "lower",
           "The least ε that an attack proved. It must stay below the claimed ε.", _SIZE),
    Metric("audit/noise_ratio", "noise, measured over planned", None,
           "The noise that was found, over the noise that was accounted. 1 is right."),
    Metric("audit/pull_ratio", "a row's pull, measured over planned", None,
           "A planted row's effect, over the clip norm. It must not be above 1."),
)
# fmt: on
_BY_NAME = {metric.name: metric for metric in BUILT_IN}


def headline_among(metrics: Collection[str]) -> str:
    """The metric that a report ranks by, unless it is told another."""
    no_positive_class = "macro_roc_auc" in metrics and "calibration/mean_error" not in metrics
    suited = ACCURACY if no_positive_class else AUC, "c_index", "mse", ACCURACY, LOSS
    return next((name for name in suited if name in metrics), EPSILON)


def shown_among(metrics: Collection[str]) -> list[str]:
    """Pick the few of these metrics that the terminal prints for a run on real sites."""
    return [name for name in (AUC, ACCURACY, "brier", "mse", "r2", "c_index") if name in metrics]


def metric_of(key: str, declared: Iterable[Metric] = ()) -> Metric:
    """What is known of a logged metric. One that nobody has declared has no direction."""
    known, name = _BY_NAME | {m.name: m for m in declared}, key.removeprefix("validation/")
    family = "/".join(name.split("/")[:2])
    found = known.get(name) or known.get(family) or known.get(name.partition("/at_")[0])
    return found or Metric(key, key.replace("_", " "))
