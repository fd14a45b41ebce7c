"""Membership attacks on the final model: by its loss on a row (Yeom et al. 2018), and by that set
against reference models' (the offline LiRA of Carlini et al. 2022, with one variance)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.audits.shadows import train_shadows
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.features import clip_rows
from fl_dp.data.encoding.sparse import in_pieces
from fl_dp.errors import require
from fl_dp.evaluation.ranking import Ranking
from fl_dp.federated.audit import Audit, Target, verdict
from fl_dp.federated.round import Memory
from fl_dp.needs import Need

_RISK = 0.005  # in each of an attack's two rates
_MOST_SHADOWS = 256  # each takes as long as the run, and keeps a margin for every row


@dataclass(frozen=True)
class Membership(Audit):
    shadows: int = 0

    needs: ClassVar = (Need.CLASSES,)

    def __post_init__(self) -> None:
        advice = f"give an even number of reference models up to {_MOST_SHADOWS}, or 0 for none."
        require(
            self.shadows in range(0, _MOST_SHADOWS + 1, 2), "audit.shadows", self.shadows, advice
        )

    def results(self, target: Target, model: np.ndarray, memory: Memory) -> dict[str, float]:
        data = _pooled(target)
        rows, member = (
            data.train,
            np.arange(len(data.train)) < len(data.train) - len(target.source.held_out),
        )
        losses = target.architecture.loss.value(*_scores(target, model, rows))
        attacks = {"": losses}  # the lower, the likelier a member
        if self.shadows:
            attacks["reference_"] = -self._excess_margins(target, model, data)
        metrics: dict[str, float] = {}
        everyone = {"": np.ones(len(rows), bool)}
        groups = {f"/{name}": rows.groups == index for index, name in enumerate(data.groups)}
        for attack, values in attacks.items():
            for group, own in (everyone | groups).items():
                found = separation(values[own & member], values[own & ~member])
                metrics |= {f"audit/{attack}{name}{group}": v for name, v in found.items()}
        allowed = _allowed(target, 0.01)
        most = _allowed(target, _most_false_positives(len(target.source.held_out)))
        rates = (metrics[f"audit/{attack}tpr_at_1pct_fpr"] for attack in attacks)
        failed = any(_least_rate(rate, int(member.sum())) > most for rate in rates)
        # On most tables these attacks find nothing even without DP, so they can confirm nothing.
        return metrics | {"audit/tpr_allowed": allowed} | verdict(failed, sharp=False)

    def _excess_margins(self, target: Target, model: np.ndarray, data: Dataset) -> np.ndarray:
        """How far each row's margin exceeds that of the models which did not train on it."""
        weights, inside = train_shadows(target, data, self.shadows)
        margins = np.array([_margins(*_scores(target, each, data.train)) for each in weights])
        with_it, without = (np.mean(margins, axis=0, where=side) for side in (inside, ~inside))
        own = _margins(*_scores(target, model, data.train))
        # The run had more rows and its noise, so its margins may lie on another scale.
        middle = (with_it + without) / 2
        slope, offset = np.polyfit(middle, own, 1) if np.ptp(middle) > 0 else (0.0, 0.0)
        return own - offset - slope * without


def _pooled(target: Target) -> Dataset:
    """The members and then the others, as the model takes them."""
    source, norm = target.source, target.data.encoding.row_norm
    rows = Split.joined(source.train, source.held_out)
    return replace(source, train=replace(rows, features=clip_rows(rows.features, norm)))


def _scores(target: Target, model: np.ndarray, rows: Split) -> tuple[np.ndarray, np.ndarray]:
    """(rows, classes): the scores, and whether a class is the row's own."""
    by_piece = [target.architecture.scores(model, each) for each in in_pieces(rows.features)]
    scores = np.concatenate(by_piece).astype(float)
    return scores, rows.targets(scores.shape[1])


def _margins(scores: np.ndarray, own: np.ndarray) -> np.ndarray:
    """The log-odds of each row's own class."""
    return scores[own] - np.logaddexp.reduce(np.where(own, -np.inf, scores), axis=1)


def _allowed(target: Target, false_positives: float) -> float:
    """The most members that the run's ε and δ let any attack find."""
    epsilon = max(client.ledger.epsilon() for client in target.clients)
    delta = max(client.ledger.delta() for client in target.clients)
    either = math.exp(min(epsilon, 700)) * false_positives + delta
    return min(either, 1 - math.exp(-epsilon) * (1 - false_positives - delta), 1.0)


def _most_false_positives(others: int) -> float:
    from scipy.special import betaincinv

    return float(betaincinv(others // 100 + 1, others - others // 100, 1 - _RISK))


def _least_rate(rate: float, members: int) -> float:
    from scipy.special import betaincinv

    found = round(rate * members)
    return float(betaincinv(found, members - found + 1, _RISK)) if found else 0.0


def separation(members: np.ndarray, others: np.ndarray) -> dict[str, float]:
    """How well a low value tells members from others."""
    if not len(members) or not len(others):
        return {"auc": np.nan, "tpr_at_1pct_fpr": np.nan}
    ranking = Ranking.of(np.concatenate([members, others])[None], others[None])
    return {
        "auc": float(ranking.roc_auc()[0]),
        "tpr_at_1pct_fpr": float(np.mean(members < ranking.positives[0, len(others) // 100])),
    }
