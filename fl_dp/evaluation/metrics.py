"""The list of the built-in metrics, in the order in which tables show them.

A metric of predictions is defined beside its formula. Those that a run logs about itself, such as
its ε or an audit's results, are described here.
"""

from collections.abc import Collection, Iterable

from fl_dp.evaluation import errors, fairness, ranking, risks, times, utility
from fl_dp.evaluation.metric import SHARE, SIZE, Metric

# The logged names that other packages mention most.
EPSILON, LOSS = "privacy/epsilon", "loss"
ACCURACY, F1, AUC = utility.ACCURACY.name, utility.F1.name, ranking.ROC_AUC.name
ODDS, PARITY = fairness.ODDS_DIFFERENCE.name, fairness.PARITY_DIFFERENCE.name

_OF_COSTS = (
    Metric(
        EPSILON,
        "ε spent",
        "lower",
        "The privacy budget that the whole run used, at the client that used the most. Lower is "
        "more private.",
        SIZE,
        heading="ε spent",
    ),
    Metric(
        "privacy/epsilon_with_tuning",
        "ε with tuning",
        "lower",
        "The budget used, when the tuning trials are counted too. Lower is more private.",
        SIZE,
        heading="ε with tuning",
    ),
    Metric(
        "communication/exchanges",
        "exchanges",
        "lower",
        "How often the server had to wait for the clients' answers.",
        SIZE,
    ),
    Metric(
        "communication/bytes",
        "bytes sent",
        "lower",
        "What the server and all the clients would send each other.",
        SIZE,
    ),
)
_OF_PREDICTIONS = (
    utility.ACCURACY,
    utility.BALANCED_ACCURACY,
    utility.F1,
    ranking.ROC_AUC,
    ranking.MACRO_ROC_AUC,
    ranking.AVERAGE_PRECISION,
    utility.PRECISION,
    utility.RECALL,
    times.C_INDEX,
    errors.R2,
    errors.MSE,
    errors.MAE,
    risks.BRIER,
    risks.MEAN_ERROR,
    risks.OBSERVED_TO_EXPECTED,
    risks.SLOPE,
    Metric(
        LOSS, "loss", "lower", "The mean of the loss that training lowers. Lower is better.", SIZE
    ),
    errors.MAE_DIFFERENCE,
    *fairness.FAIRNESS_METRICS,
)
# What the metrics above are called when they are computed within each group.
WITHIN_GROUPS = tuple(
    Metric(
        metric.by_group,
        metric.label,
        metric.better,
        f"The {metric.label} within a group. Equal is fair.",
        metric.limits,
    )
    for metric in _OF_PREDICTIONS
    if metric.by_group not in ("", metric.name)
)
_OF_CLIENTS = (
    Metric(
        "clients/accuracy_min",
        "lowest client accuracy",
        "higher",
        "The accuracy at the client that is served worst. Higher is better.",
        SHARE,
    ),
    Metric(
        "clients/accuracy_mean",
        "mean client accuracy",
        "higher",
        "The unweighted mean of the clients' accuracies. Higher is better.",
        SHARE,
    ),
    Metric(
        "local/accuracy_mean",
        "mean local accuracy",
        "higher",
        "The mean accuracy of the models that the clients sent. Higher is better.",
        SHARE,
    ),
)
_OF_AUDITS = (
    Metric(
        "audit/auc",
        "membership AUC",
        "lower",
        "How well an attack tells training rows from others; 0.5 is chance. Lower is more private.",
        SHARE,
        heading="member AUC",
        figure="audit",
    ),
    Metric(
        "audit/reference_auc",
        "membership AUC with reference models",
        "lower",
        "The same AUC, for an attack with models of its own. Lower is more private.",
        SHARE,
        heading="with shadows",
    ),
    Metric(
        "audit/tpr_at_1pct_fpr",
        "members found at 1% false positives",
        "lower",
        "The training rows that an attack finds; 0.01 is chance. Lower is more private.",
        SHARE,
        figure="audit",
    ),
    Metric(
        "audit/reference_tpr_at_1pct_fpr",
        "members found with reference models",
        "lower",
        "The same, for an attack with models of its own. Lower is more private.",
        SHARE,
        figure="audit",
    ),
    Metric(
        "audit/epsilon_lower",
        "audited lower bound on ε",
        "lower",
        "The least ε that an attack proved. It must stay below the claimed ε.",
        SIZE,
        heading="ε at least",
        figure="audit",
    ),
    Metric(
        "audit/noise_ratio",
        "noise, measured over planned",
        meaning="The noise that was found, over the noise that was accounted. 1 is right.",
        heading="noise ratio",
        figure="audit",
    ),
    Metric(
        "audit/pull_ratio",
        "a row's pull, measured over planned",
        meaning="A planted row's effect, over the clip norm. It must not be above 1.",
        heading="pull ratio",
        figure="audit",
    ),
)
BUILT_IN = *_OF_COSTS, *_OF_PREDICTIONS, *WITHIN_GROUPS, *_OF_CLIENTS, *_OF_AUDITS
_OF_SCORES = ranking.ROC_AUC, ranking.MACRO_ROC_AUC, ranking.AVERAGE_PRECISION, risks.BRIER
_OF_CALIBRATION = risks.MEAN_ERROR, risks.OBSERVED_TO_EXPECTED, risks.SLOPE
_WITHOUT_THRESHOLD = {LOSS} | {
    metric.name for metric in (*_OF_COSTS, *_OF_AUDITS, *_OF_SCORES, *_OF_CALIBRATION)
}
_BY_NAME = {metric.name: metric for metric in BUILT_IN}


def shown_among(metrics: Collection[str]) -> list[str]:
    """Pick the few of these metrics that the terminal prints for a run on real sites."""
    return [m.name for m in BUILT_IN if "real sites" in m.listed_in and m.name in metrics]


def needs_threshold(key: str) -> bool:
    """Tell whether a classifier's metric may depend on which class it gives each row.

    Only our own metrics of rankings, risks and budgets are known not to.
    """
    return metric_of(key).name not in _WITHOUT_THRESHOLD


def metric_of(key: str, declared: Iterable[Metric] = ()) -> Metric:
    """Look up a logged name, which may be of one group, one horizon or the validation rows.

    A metric that nobody has declared has no direction.
    """
    metrics = _BY_NAME | {metric.name: metric for metric in declared}
    name = key.removeprefix("validation/")
    without_group, without_horizon = "/".join(name.split("/")[:2]), name.partition("/at_")[0]
    metric = metrics.get(name) or metrics.get(without_group) or metrics.get(without_horizon)
    return metric or Metric(key, key.replace("_", " "))
