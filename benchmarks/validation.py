"""How often real sites' intervals hold the truth, and how wide the AUC's is beside the exact one.

    python -m benchmarks.validation [REPEATS] [PATH of the stroke trial's ist.csv.xz]

Each repeat draws new held-out rows from a large population, whose own metrics are the truth, and
new noise. The exact interval is DeLong's, of the same rows. The noise is that of ε = 1 and δ = 1e-5
in a secure sum of four sites, one of which may collude, unless a row's name says otherwise.
"""

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd
from dp_accounting import get_sigma_gaussian
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from fl_dp.evaluation.histograms import ERROR_PREFIX, Z_95
from fl_dp.evaluation.validation import count_risks, curve_in, metrics_of_risks
from fl_dp.federated.noisy_scores import RISKS_WEIGHT

Population = tuple[np.ndarray, np.ndarray]  # each row's predicted log-odds, and if it had the event

_SIGMA = get_sigma_gaussian(1.0, 1e-5)
SECURE_SUM = _SIGMA * (4 / 3) ** 0.5
_OTHER_NOISES = {
    "local noise": _SIGMA * 2,
    "with groups": SECURE_SUM * (1 + 1 / RISKS_WEIGHT) ** 0.5,
    "estimated schema": get_sigma_gaussian(0.5, 5e-6) * (4 / 3) ** 0.5,
}


def synthetic(prevalence: float, spread: float, kind: str = "calibrated") -> Population:
    """Make a population whose true log-odds have this standard deviation."""
    draw, size = np.random.default_rng(11), 300_000
    scores = spread * draw.normal(size=size)
    if kind == "heavy tails":
        scores = spread * draw.standard_t(5, size) * 0.6**0.5
    if kind == "six scores":
        scores = spread * (draw.binomial(5, 0.3, size) - 1.5)
    at_random = 0.15 if kind == "15% of events at random" else 0.0

    def risks(offset: float) -> np.ndarray:
        return at_random * prevalence + (1 - at_random) * expit(offset + scores)

    offset = brentq(lambda offset: risks(offset).mean() - prevalence, -30, 30)
    slope, shift = {"too sure": (1.6, 0), "risks far too high": (1, 2.5)}.get(kind, (1, 0))
    return offset + shift + slope * scores, draw.random(size) < risks(offset)


def stroke(path: str, outcome: str) -> Population:
    """Fit a model to a quarter of the International Stroke Trial, and score the other patients."""
    table = pd.read_csv(path, encoding="latin-1", low_memory=False)
    columns = ["AGE", "RSBP", "RDELAY", "RCONSC", "SEX", "STYPE", "RDEF1", "RDEF2", "RDEF3"]
    inputs, events = scale(pd.get_dummies(table[columns], dtype=float)), table[outcome] == 1
    fitted = np.arange(len(table)) % 4 == 0
    model = LogisticRegression().fit(inputs[fitted], events[fitted])
    return model.decision_function(inputs[~fitted]), events[~fitted].to_numpy()


def delong(log_odds: np.ndarray, events: np.ndarray) -> tuple[float, float]:
    """Return the exact AUC and its standard error."""
    ranks = rankdata(log_odds)
    of_events, of_others = (
        (ranks[side] - rankdata(log_odds[side])) / (~side).sum() for side in (events, ~events)
    )
    variance = of_events.var(ddof=1) / len(of_events) + of_others.var(ddof=1) / len(of_others)
    return of_events.mean(), variance**0.5


def exact_metrics(log_odds: np.ndarray, events: np.ndarray) -> dict[str, float]:
    """Compute the metrics from the rows themselves, with none of fl_dp's code."""
    line = LogisticRegression(C=np.inf, tol=1e-8).fit(log_odds[:, None], events)
    errors = expit(log_odds) - events
    return {
        "roc_auc": delong(log_odds, events)[0],
        "calibration/slope": line.coef_.item(),
        "calibration/mean_error": errors.mean(),
        "brier": (errors**2).mean(),
        "accuracy": ((log_odds > 0) == events).mean(),
    }


def validated(
    rows: Population, std: float, draw: np.random.Generator
) -> tuple[dict[str, float], np.ndarray]:
    """Return the metrics that sites with these rows would get, and the edges of their curve."""
    (log_odds, events), asked = rows, []

    def count_rows(edges: np.ndarray, by_outcome: bool, share: float) -> np.ndarray:
        asked.append(np.r_[-np.inf, edges, np.inf])
        counts = np.array([np.histogram(log_odds[events == y], asked[-1])[0] for y in (0, 1)])
        return draw.normal(counts if by_outcome else counts.sum(axis=0), std / share**0.5)

    return metrics_of_risks(count_risks(count_rows, len(events), std), True), asked[-1]


def measure(population: Population, events: int, std: float, repeats: int) -> dict[str, float]:
    """Return the true AUC, its interval's width over the exact one's, and each coverage.

    The rows are as many as have `events` of the rarer outcome on average. A metric that is
    undefined counts as not covered.
    """
    order = np.argsort(population[0])
    log_odds, had_event = population[0][order], population[1][order]
    truth, events_below = exact_metrics(log_odds, had_event), np.r_[0, had_event.cumsum()]
    size = round(events / min(had_event.mean(), 1 - had_event.mean()))
    draw, results = np.random.default_rng(12), []
    for _ in range(repeats):
        chosen = draw.integers(len(log_odds), size=size)
        rows = log_odds[chosen], had_event[chosen]
        metrics, edges = validated(rows, std, draw)
        halves = {name: Z_95 * metrics[ERROR_PREFIX + name] for name in truth}
        result = {"width": halves["roc_auc"] / (Z_95 * delong(*rows)[1])}
        result |= {name: abs(metrics[name] - truth[name]) <= halves[name] for name in truth}
        ends, curve = np.searchsorted(log_odds, edges), curve_in(metrics)
        if len(curve) == len(ends) - 1 and np.diff(ends).all():  # no bin was empty
            shares = np.diff(events_below[ends]) / np.diff(ends)
            pairs = zip(curve, shares, strict=True)
            result["curve"] = np.mean([point.low <= share <= point.high for point, share in pairs])
        results.append(result)
    return {"rows": size, "AUC": truth["roc_auc"], **pd.DataFrame(results).mean().to_dict()}


def _cases(path: str | None) -> Iterator[tuple[str, Population, int, float]]:
    for prevalence, spread in (0.05, 0.8), (0.05, 1.4), (0.05, 2), (0.05, 3), (0.005, 1.4):
        yield f"{prevalence:.1%} events", synthetic(prevalence, spread), 100, SECURE_SUM
    for prevalence in 0.2, 0.4, 0.85:
        yield f"{prevalence:.1%} events", synthetic(prevalence, 1.6), 100, SECURE_SUM
    for kind in "heavy tails", "six scores", "too sure", "risks far too high":
        yield kind, synthetic(0.07, 1.4, kind), 100, SECURE_SUM
    bent = synthetic(0.07, 2, "15% of events at random")
    for events in 100, 1000:
        yield "15% of events at random", bent, events, SECURE_SUM
    usual = synthetic(0.07, 1.4)
    for events in 50, 300, 2000:
        yield "7.0% events", usual, events, SECURE_SUM
    for name, std in _OTHER_NOISES.items():
        yield name, usual, 100, std
    if path:
        for outcome, name in ("ID14", "stroke, 14 days"), ("DIED", "stroke, any death"):
            for events in 100, 500:
                yield name, stroke(path, outcome), events, SECURE_SUM


def main() -> None:
    """Print a row for each case."""
    repeats = int(sys.argv[1]) if sys.argv[1:] else 400
    table = {
        (name, events, place): measure(population, events, std, repeats)
        for place, (name, population, events, std) in enumerate(_cases((*sys.argv[2:], None)[0]))
    }
    print(pd.DataFrame(table).T.droplevel(2).round(3).to_string())


if __name__ == "__main__":
    main()
