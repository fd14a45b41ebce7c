"""The encoding and the decision, described so that another program can repeat them."""

from typing import Any

from fl_dp.evaluation.decision import GROUP_RULE

_READERS = {
    "number": "The cell's number. `notation` is its decimal mark; true is 1 and false is 0.",
    "log": "sign(x)·ln(1 + |x|) of the cell's number x. `notation` is its decimal mark.",
    "digits": "The first whole number in the cell's text, less one if the text starts with '<'.",
    "year": "A date as year + (month − 1 + (day − 1) / days in the month) / 12. `notation` is the "
    "order of a short date's parts; with 'or serial', a number is the days since 1899-12-30.",
    "month": "A date's month, from 1 to 12. `notation` is the order of a short date's parts.",
}
_RULES = {
    "model": "torch.export.load('model.pt2').module() maps float32 (rows, inputs) to a score for "
    "each of `classes`. A row's inputs are those of `features`, in order. If `row_norm` is set, a "
    "longer row is scaled down to that Euclidean length.",
    "number": "A feature with a `reader` gives (clip(value, low, high) − centre) / scale, or 0 if "
    "the cell is missing or unreadable. With `flags_missing`, a second input is 1 for such a cell.",
    "category": "A feature with `values` is one-hot over them, with one more input for any other. "
    "A cell is compared in NFKC, case-folded, with single spaces and no final full stop; a missing "
    "one is ''. With `shares`, each input but the last becomes (x − share) / √(share·(1 − share)).",
}
_OF_ARRAYS = (
    "torch.export.load('model.pt2').module() maps float32 (rows, ...) to a score for each of "
    "`classes`. It takes a row as {}, after (x − `block.centre`) / `block.scale`. If `row_norm` is "
    "set, a longer row is scaled down to that Euclidean length."
)
_BY_GROUP = (
    "A row's group is its cells in `groups.columns`, joined by ' and '; an empty cell, or a mark "
    "such as ? or NA that is no group's name, is '(missing)'. Draw u uniformly from 0 to 1. From "
    "the group's entry in `groups.rules`, take the "
    "threshold `low` if u < `chance_above_low`, else `middle` if u < `chance_above_middle`, else "
    "`high`; for any other group take 0. The prediction is the second class if scores[1] − "
    "scores[0] exceeds that."
)


def describe_inputs(stored: dict[str, Any]) -> dict[str, Any]:
    encoding, threshold = stored["encoding"], stored.get("decision", {}).get("threshold")
    decision = "The prediction is the class with the highest score."
    if threshold is not None:
        decision = "The prediction is the second class if scores[1] − scores[0] > `threshold`."
    by_group = {}
    if groups := stored.get("groups"):
        chosen, decision = stored["decision"], _BY_GROUP
        each = {g: {part: chosen[f"{part}/{g}"] for part in GROUP_RULE} for g in groups["names"]}
        by_group["groups"] = {"columns": groups["columns"], "rules": each}
    if not stored["model"].get("hinge"):
        decision += " The scores' softmax gives probabilities."
    used = {feature.get("reader") for feature in encoding["features"]}
    readers = {name: text for name, text in _READERS.items() if name in used}
    rules = _RULES | {"readers": readers, "decision": decision}
    if "block" in encoding:
        takes = "its numbers in one flat row" if "sizes" in stored["model"] else "`block.shape`"
        rules = {"model": _OF_ARRAYS.format(takes), "decision": decision}
    return {
        "rules": rules,
        "classes": stored["classes"],
        "threshold": threshold,
        **by_group,
        **encoding,
    }
