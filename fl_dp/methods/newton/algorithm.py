"""`algorithm=newton`: a linear or additive model from a few noisy sums over all the rows.

The sums are queries that together make one Gaussian release in each client's ledger. All else
follows from their answers, so the model and its table of effects have the same guarantee.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from fl_dp.data.dataset import Dataset
from fl_dp.errors import require
from fl_dp.evaluation.histograms import Z_95
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.parts import Parts
from fl_dp.federated.round import Memory
from fl_dp.gate.query import Arrays, Ask, Public, Query
from fl_dp.methods.newton import queries
from fl_dp.methods.newton.design import Design
from fl_dp.methods.newton.families import Family, family_of
from fl_dp.methods.newton.fitting import Fitter
from fl_dp.methods.newton.intervals import Verdict, estimates
from fl_dp.methods.newton.whitening import Sum, whiten
from fl_dp.tasks.task import Task

MOST_INPUTS = 600  # a message has the square of this many numbers
_WITHOUT_DP = {
    Verdict.NO_ROWS: "not estimable: no row has this level, or its reference",
    Verdict.UNKNOWN: "not estimable: other terms determine it, or it separates the outcomes",
}
_WITH_DP = {
    Verdict.NO_ROWS: "not estimable at this budget: too few rows have this level, or its reference",
    Verdict.UNKNOWN: "not estimable at this budget: noise hides how the outcome depends on it",
    Verdict.SHIFTED: (
        "not estimable at this budget: it rests on a few extreme rows, which privacy must limit. "
        "Take the logarithm of a skewed number or outcome, or use model=additive, and declare "
        "dataset.bounds"
    ),
    Verdict.NOT_SOUGHT: (
        "not estimable at this budget: there are too many terms for so few rows. Name fewer "
        "columns in dataset.features, and the one that matters in dataset.exposure"
    ),
}


@dataclass(frozen=True)
class Newton(Algorithm):
    """Fits the model in one round of queries, and estimates each term's effect."""

    takes_one_round: ClassVar = True

    def configure(self, parts: Parts) -> Parts:
        """The algorithm is its own estimator."""
        return replace(parts, estimator=self)

    def check_task(self, task: Task) -> None:
        """Refuse a task that has no family."""
        _family(task)

    def check(self, data: Dataset) -> None:
        """Refuse a table whose inputs are no terms of a regression, or are too many."""
        encoding = data.encoding
        advice = "it needs a table's numbers and categories, and no text, images or arrays."
        is_plain = encoding.features and not encoding.embeddings and encoding.row_norm == np.inf
        require(is_plain, "algorithm", "newton", advice)
        advice = (
            "it takes two classes; name one in dataset.positive, with dataset.one_vs_rest=true."
        )
        require(
            len(data.classes) <= 2 or data.train.values is not None, "algorithm", "newton", advice
        )
        advice = (
            f"it takes up to {MOST_INPUTS} inputs, and there are {encoding.width:,}. Name the "
            "columns to adjust for, in dataset.features."
        )
        require(encoding.width <= MOST_INPUTS, "algorithm", "newton", advice)

    def queries(self, task: Task, inputs: int) -> list[tuple[Query, Arrays]]:
        """Every query that `fit` asks, with public arrays of the right shapes."""
        return queries.planned(_family(task), inputs)

    def fit(
        self, ask: Ask, about: Public, data: Dataset, task: Task, by_person: bool
    ) -> tuple[np.ndarray, Memory]:
        """The model's flat weights, and what `effects` needs. It reads only the data's schema."""

        def ask_all(query: Query, arrays: Arrays, share: float) -> Sum:
            answers = ask(query, about._replace(arrays=arrays), share)
            units = sum(client.size for client in answers.clients)
            return Sum(np.asarray(answers.total), answers.pooled_noise, units)

        design, family = Design.of(data), _family(task)
        whitening = whiten(ask_all, design, family)
        fitter = Fitter(ask_all, design, family, whitening)
        point, quadratic = fitter.private() if whitening.noise else fitter.exact(by_person)
        intercepts, coefficients = np.split(point, [family.intercepts])
        slopes = whitening.arrays["basis"][:, : len(coefficients)] @ coefficients
        layer = family.layer(queries.intercept_scale(family) * intercepts, slopes)
        return layer.ravel().astype(np.float32), estimates(quadratic, design, family, whitening)

    def effects(self, memory: Memory, data: Dataset, task: Task, private: bool) -> pd.DataFrame:
        """The table of effects.csv, with the exposure's terms first."""
        family, notes, rows = _family(task), _WITH_DP if private else _WITHOUT_DP, []
        for place, term in enumerate(Design.of(data).terms):
            verdict = Verdict(int(memory["verdict"][place]))
            if verdict == Verdict.NO_ROWS and term.is_optional:
                continue
            estimate, error, noise = (
                np.nan if verdict else float(memory[name][place])
                for name in ("estimate", "error", "noise")
            )
            interval = estimate + Z_95 * error * np.array([0, -1, 1])
            with np.errstate(over="ignore"):
                ratio, low, high = np.exp(interval) if family.is_ratio else interval
            rows.append(
                {
                    "column": term.column,
                    "level": term.name,
                    "reference": term.reference,
                    "estimate": estimate,
                    "standard_error": error,
                    "ratio": ratio,
                    "ci_low": low,
                    "ci_high": high,
                    "measure": family.measure,
                    "exposure": term.column == data.exposure,
                    "noise_share": (noise / error) ** 2 if error else 0.0,
                    "note": notes.get(verdict, ""),
                }
            )
        return pd.DataFrame(rows)


def _family(task: Task) -> Family:
    family = family_of(task)
    advice = "it fits two classes, a quantity, or survival without late entry or competing events."
    require(family, "algorithm", "newton", advice)
    assert family
    return family
