"""The privacy statement, and what speaks against a release. Neither quotes the table."""

import math
import re
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context
from typing import Any, NamedTuple

from fl_dp.tracking.runs import CODE_TAG, TUNED_TAG, VERDICT_TAG, StoredRun

_ADJACENCY = {
    "add_remove": "Zero-out: one {0} is swapped for a blank that contributes nothing. Sizes stay.",
    "replace": "Replace-one: one {0} is swapped for any other. Sizes stay.",
}
_TRUST = {
    "local": "Each client adds its own noise, so the server need not be trusted with training "
    "rows. All clients were simulated in one process, whose operator saw every row.",
    "server": "The server clips and noises the clients' updates, and is trusted. All clients were "
    "simulated in one process, whose operator saw every row.",
}


class Objection(NamedTuple):
    fault: str
    remedy: str


def objections(run: StoredRun, privacy: dict[str, Any]) -> list[Objection]:
    guarantee, seeded = privacy["guarantee"], privacy["noise"] == "seeded"
    found = {
        Objection(
            "It was trained without DP.", "Use mechanism=dpsgd with a finite epsilon."
        ): guarantee == "none",
        Objection(
            "Its ε is nominal: the run does not give it.",
            "Use mechanism=output or dpsgd, and not dataset.scaling=flamby.",
        ): guarantee == "nominal",
        Objection(
            "It was seeded, and whoever knows or guesses the seed knows the noise.",
            "Set seed=null.",
        ): seeded,
        Objection(
            "Its noise did not come from a cryptographic generator.", "Run it with rerun=true."
        ): not (seeded or privacy.get("cryptographic")),
        Objection(
            "Its encoding was fitted on held-out rows, which ε does not cover.",
            "Set dataset.schema=declared or private.",
        ): _schema(privacy) == "held_out",
        Objection("It failed its audit.", "Find the fault before you train again."): run.tags.get(
            VERDICT_TAG
        )
        == "failed",
    }
    return [objection for objection, applies in found.items() if applies]


def _schema(privacy: dict[str, Any]) -> str:
    """A private schema that spent nothing was fitted without DP."""
    schema = privacy.get("schema", {})
    source = schema.get("source", "held_out")
    return "held_out" if source == "private" and "epsilon" not in schema else source


def _up(number: float) -> str:
    """Never rounded down."""
    return f"{float(Context(4, ROUND_CEILING).create_decimal(f'{number:.12g}')):g}"


def _cost(epsilon: float | None, delta: float) -> str:
    bounded = epsilon is not None and math.isfinite(epsilon)
    return f"ε = {_up(epsilon or 0)} and δ = {_up(delta)}" if bounded else "No finite ε"


def statement(run: StoredRun, privacy: dict[str, Any], against: list[Objection]) -> str:
    """As Markdown."""
    lines = ["# Privacy statement", ""]
    if against:
        lines += ["**This export was forced. The guarantee below does not hold for it:**", ""]
        lines += [*(f"- {each.fault}" for each in against), ""]
    if run.tags["data.synthetic"] == "true":
        lines += ["The model was trained on synthetic data.", ""]
    lines += ["It covers `model.pt2` and `encoding.json`, which says how to use the model.", ""]
    lines += ["| | |", "|---|---|", *(f"| {k} | {v} |" for k, v in _facts(run, privacy))]
    lines += ["", "## Not covered", "", *(f"- {each}" for each in _uncovered(run, privacy))]
    return "\n".join(lines) + "\n"


def _facts(run: StoredRun, privacy: dict[str, Any]) -> Iterator[tuple[str, str]]:
    clients = [client for client in privacy["clients"] if client["rows"]]
    unit = "row" if privacy["unit"] == "record" else "client"
    mechanism = re.sub(r"\W", "_", run.params["mechanism"])
    yield (
        "Mechanism",
        f"`{mechanism}`, in {run.params['rounds']} rounds; fl_dp {run.tags['version']}",
    )
    yield "Unit", "One row of one client" if unit == "row" else "One client, with all its rows"
    yield "Adjacency", _ADJACENCY.get(privacy["neighbours"], "The mechanism's own").format(unit)
    cost = _cost(privacy["epsilon"], max(client["delta"] for client in clients))
    accountants = ", ".join(sorted({re.sub(r"\W", "_", c["accountant"]) for c in clients}))
    yield "Without tuning", f"{cost}, for the whole run and its worst client (`{accountants}`)"
    tuning = "fl_dp did not tune this run, and cannot count any choice that was made by hand"
    if TUNED_TAG in run.tags:
        both = _cost(*(run.metrics[f"privacy/{name}_with_tuning"] for name in ("epsilon", "delta")))
        tuning = f"{both}, for the trials that chose its settings and this run together"
    yield "With tuning", tuning
    schema = privacy.get("schema", {})
    sources = {
        "held_out": "Fitted on held-out rows, without DP",
        "declared": "Declared beforehand, and taken to be public",
        "private": "Estimated from held-out rows, on which no client trained, at "
        + _cost(schema.get("epsilon"), schema.get("delta", 0)),
    }
    yield "Ranges and categories", sources[_schema(privacy)]
    if "epsilon" in (decision := privacy.get("decision", {})):
        cost = _cost(decision["epsilon"], decision["delta"])
        yield "Thresholds", f"Chosen on validation rows, on which no client trained, at {cost}"
    yield "Trust", _TRUST[privacy["trust"]]
    yield (
        "Noise",
        "From ChaCha20, with a secret key" if privacy.get("cryptographic") else "Ordinary",
    )
    yield "Audit", run.tags.get(VERDICT_TAG, "none").capitalize()


def _uncovered(run: StoredRun, privacy: dict[str, Any]) -> Iterator[str]:
    yield "Other runs on the same rows, and any choice among them. Their budgets add up."
    if privacy["unit"] == "record":
        yield (
            "A person with several rows. ε protects one row; a person with k rows gets kε, and δ "
            "times k·e^((k−1)ε)."
        )
    yield (
        "The table's layout: the columns' names, kinds and notation, and the classes, of which the "
        "rarer may have been made the positive one."
    )
    yield "The clients' number and sizes, and which rows each holds or were held out."
    charged = "epsilon" in privacy.get("decision", {})
    if TUNED_TAG in run.tags and charged:
        yield "The validation rows, as far as the tuned settings were chosen on them."
    elif float(run.params.get("dataset.validation_fraction", 0)) and not charged:
        yield "The validation rows, on which any threshold and tuned settings were chosen."
    if any(key.startswith("decision/low/") for key in run.metrics):
        yield "The groups' names, which are those of the held-out rows."
    if CODE_TAG in run.tags:
        yield "Code of the author's own that took part. fl_dp cannot check its proofs."
    yield "The run's metrics, predictions and checkpoints, none of which is in this folder."
    yield "Attacks on floating-point arithmetic."
