"""privacy.md: the run's ledger, in words. It quotes no cell and no size of the table."""

import math
import re
from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, Context
from typing import Any

from fl_dp.accounting.trade_off import bound_from_budget, most_found
from fl_dp.tracking.runs import ENDED_EARLY_TAG, STUDY_TAG, VERDICT_TAG, StoredRun

_FALSE_ALARMS = 0.01
_UNITS = {"record": "row", "person": "person", "client": "client"}
_ROWS = {"training": "Training", "validation": "Validation", "held_out": "Held-out", "all": "All"}
_PURPOSES = {
    "training": "the model's weights",
    "statistics": "counts that steered training",
    "calibration": "the intercept and slope that recalibrate it",
    "thresholds": "the thresholds for predictions",
    "scores": "counts from which the model's card was estimated",
    "schema": "what was not declared: classes, groups, categories, ranges, formats and centres",
    "description": "the counts and sums from which the table and any curves follow",
}
_WEIGHTS_AND_EFFECTS = "the model's weights, and the effects with their intervals"
_NEIGHBOURS = {"add_remove": "swapped for a blank", "replace": "swapped for any other"}
_TRUST = {
    "local": "Each client added its own noise, so the guarantee holds against the server too.",
    "server": "The server added the noise. It saw each client's update, and had to be trusted.",
    "secure_sum": (
        "The clients shared the noise, which assumes a secure sum: the server may see only the sum "
        "of their messages. The guarantee holds against the server and {colluders} colluding "
        "client(s), if at most {dropouts} fail to send. It does not hold against more."
    ),
}


def _up(number: float) -> str:
    """Round a cost up to two digits, so that it is never understated. A run spends within 1% of its
    budget, so this mostly gives the budget itself."""
    return f"{float(Context(2, ROUND_CEILING).create_decimal(f'{number:.9g}')):g}"


def _cost(epsilon: float | None, delta: float) -> str:
    return "no finite ε" if epsilon is None else f"ε = {_up(epsilon)} and δ = {_up(delta)}"


def statement(
    run: StoredRun,
    privacy: dict[str, Any],
    faults: Sequence[str],
    earlier: int,
    has_effects: bool = False,
) -> str:
    """Write the statement as Markdown. `faults` are those of a forced export, and `earlier` counts
    the store's other runs on the same table. `has_effects` says that the run stored effects.csv."""
    paragraphs = ["# Privacy statement"]
    if faults:
        listed = "\n".join(f"- {fault}" for fault in faults)
        paragraphs += [
            "**This export was forced. The guarantee below does not hold for it:**",
            listed,
        ]
    if run.tags["data.synthetic"] == "true":
        paragraphs.append(f"The {_product(privacy)} synthetic data.")
    paragraphs += _guarantee(privacy)
    if privacy["ledger"]:
        paragraphs += ["## What was released", *_releases(run, privacy, has_effects)]
    limits = "\n".join(f"- {limit}" for limit in _limits(run, privacy, earlier))
    return "\n\n".join([*paragraphs, "## What this does not cover", limits]) + "\n"


def _describes(privacy: dict[str, Any]) -> bool:
    """Whether the run described a cohort, and trained no model."""
    return any("description" in entry["purposes"] for entry in privacy["ledger"])


def _product(privacy: dict[str, Any]) -> str:
    return "numbers were taken from" if _describes(privacy) else "model was trained on"


def _guarantee(privacy: dict[str, Any]) -> Iterator[str]:
    unit, epsilon = _UNITS[privacy["unit"]], privacy["epsilon"]
    whose = "" if unit == "row" else ", with all their rows"
    if epsilon is None:
        yield "The model was trained without differential privacy, and has no finite ε."
        return
    cost = _cost(epsilon, privacy["delta"])
    yield (
        f"This folder, as a whole, is differentially private with **{cost}** for any one {unit} of "
        f"the table that the {_product(privacy)}{whose}."
    )
    swapped = _NEIGHBOURS.get(privacy["neighbours"], "changed as the mechanism defines")
    factor = _up(math.exp(min(float(_up(epsilon)), 700)))
    yield (
        f"Suppose that one {unit} had been {swapped}. Whatever anyone concludes from this folder "
        f"is then at most {factor} times as likely in one case as in the other, give or take a "
        f"chance of {_up(privacy['delta'])}. That holds however much else they know. A smaller ε "
        "protects more."
    )
    yield _attack(privacy, unit)


def _attack(privacy: dict[str, Any], unit: str) -> str:
    """Say how many members an attacker can find. An earlier release stored no curve."""
    share = bound_from_budget(privacy["epsilon"], privacy["delta"], _FALSE_ALARMS)
    source = "ε and δ"
    if accounts := privacy.get("accounts"):
        share, source = most_found(accounts, _FALSE_ALARMS), "the run's own trade-off curve"
    question = (
        f"Take an attacker who knows a {unit} and all the rest of the table, and who must tell "
        f"whether that {unit} was in it. If they may wrongly name {_FALSE_ALARMS:.0%} of those who "
        "were not,"
    )
    if share > 0.99:
        return f"{question} **this ε sets no useful limit** on how many members they find."
    return (
        f"{question} they find **at most {_up(100 * share)}% of the members**, where guessing "
        f"finds {_FALSE_ALARMS:.0%}. This bound follows from {source}, and holds for the "
        f"{unit} that is protected least."
    )


def _method(run: StoredRun, has_effects: bool) -> str:
    choice = run.params["algorithm" if has_effects else "mechanism"]
    name = "".join(c if c.isalnum() else "_" for c in choice)
    if has_effects:
        return f"`{name}`, from Gaussian sums over all the rows"
    return f"`{name}` in {run.params['rounds']} rounds"


def _releases(run: StoredRun, privacy: dict[str, Any], has_effects: bool) -> Iterator[str]:
    unit, purposes = _UNITS[privacy["unit"]], _PURPOSES
    if has_effects:
        purposes = _PURPOSES | {"training": _WEIGHTS_AND_EFFECTS}
    table = ["| Rows | Released with noise | Cost |", "|---|---|---|"]
    for entry in privacy["ledger"]:
        released = "; ".join(purposes[purpose] for purpose in entry["purposes"]).capitalize()
        cost = _cost(entry["epsilon"], entry["delta"])
        table.append(f"| {_ROWS[entry['rows']]} | {released} | {cost} |")
    yield "\n".join(table)
    if len(privacy["ledger"]) > 1:
        yield f"No {unit} is in two of these sets, so the largest cost counts, and not the sum."
    if _describes(privacy):
        work, at_sites = "described the cohort", "counted"
    else:
        work, at_sites = f"trained the model by {_method(run, has_effects)}", "trained on"
    source = "ChaCha20, with a secret key" if privacy.get("cryptographic") else "a known seed"
    where = "All clients were simulated in one process, whose operator saw every row."
    if STUDY_TAG in run.tags:
        where = f"Each site {at_sites} its own rows, and sent only these releases."
    named = {key: run.params.get(f"trust.{key}") for key in ("colluders", "dropouts")}
    trust = _TRUST.get(privacy["trust"], "It assumed a trust model of the author's own.")
    yield (
        f"fl_dp {run.tags['version']} {work}, with noise from {source}. "
        f"{trust.format(**named)} {where}"
    )
    if ENDED_EARLY_TAG in run.tags:
        yield (
            f"The study was finished after {run.tags[ENDED_EARLY_TAG]} rounds, so its risks were "
            "not recalibrated and it was not scored. The costs above are those of the whole plan."
        )
    if VERDICT_TAG in run.tags:
        yield f"The verdict of its audit was: {run.tags[VERDICT_TAG]}."


def _limits(run: StoredRun, privacy: dict[str, Any], earlier: int) -> Iterator[str]:
    runs = "1 other run" if earlier == 1 else f"{earlier:,} other runs"
    yield (
        f"**Other uses of the table.** {runs} in the author's store had read it before this "
        "export. Any choice of settings that rested on such runs is not covered, and the cost of "
        "each further model or result that is handed over adds to this one's."
    )
    if STUDY_TAG in run.tags:
        yield (
            "**Other studies at the sites,** which only their own ledgers count. A person who is "
            "in the tables of k sites gets k times this cost."
        )
    if privacy["unit"] == "record":
        yield (
            "**A person with several rows.** The guarantee is for one row. A person with k rows "
            "gets kε, and δ times k·e^((k−1)ε)."
        )
    yield (
        "**What was taken to be public:** the names of the columns, the settings and declarations, "
        "and the size of the table and of each client."
    )
    if not (_describes(privacy) or STUDY_TAG in run.tags):
        yield (
            "**The decision to release.** Unless its author consented beforehand, fl_dp would have "
            "stopped had the noise cost the model a column or a category. That this folder exists "
            "may therefore tell that the table has no further category, class or group that even "
            "a few rows share."
        )
    if privacy.get("names_sites"):
        yield "**The sites' names,** which head the table's columns, and were taken to be public."
    if encoders := privacy.get("encoders"):
        named = ", ".join("`" + re.sub(r"[^\w./@ -]", "_", name) + "`" for name in encoders)
        yield (
            f"**The encoder,** {named}, which was taken to be public. It was not trained here, and "
            "nothing protects any of these rows that it was itself trained on."
        )
    if privacy.get("own_code"):
        yield "**The author's own code,** which took part. fl_dp cannot check what that does."
    shown, work = ("table", "counted") if _describes(privacy) else ("model", "trained the model")
    yield (
        f"**Facts about people in general.** The {shown} may show, say, that smokers are at higher "
        "risk, whether or not a given smoker was in the table."
    )
    yield f"**Attacks on the computer** that {work}, or on floating-point arithmetic."
