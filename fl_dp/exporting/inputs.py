"""The encoding and the decision, described so that another program can repeat them."""

import math
from importlib.metadata import version
from typing import Any

from fl_dp.data.bands import band_names
from fl_dp.data.encoding.features import Encoding
from fl_dp.errors import FlDpError
from fl_dp.evaluation.decision import GROUP_RULE
from fl_dp.models.interface import shape_of
from fl_dp.tasks.built_in import task_of_model

_READERS = {
    "number": "The cell's number. `notation` is its decimal mark; true is 1 and false is 0. A "
    "limit, such as <5 or > 89, is its number.",
    "log": "sign(x)·ln(1 + |x|) of the cell's number x. `notation` is its decimal mark.",
    "digits": "The first whole number in the cell's text, less one if the text starts with '<'.",
    "year": "A date as year + (month − 1 + (day − 1) / days in the month) / 12. `notation` is the "
    "order of a short date's parts; with 'or serial', a number is the days since 1899-12-30.",
    "month": "A date's month, from 1 to 12. `notation` is the order of a short date's parts.",
}
_MODEL = (
    "torch.export.load('model.pt2').module(), which runs pickle, maps float32 (rows, "
    "*`input_shape`) to {gives}. A row's inputs are {takes}. If `row_norm` is set, a longer row is "
    "scaled down to that Euclidean length."
)
_LAYERS = (
    "weights.npz has the same model. For each NAME in `layers`, x becomes x @ NAME.weight.T + "
    "NAME.bias, and `activation` is applied between the layers."
)
_OF_TABLES = {
    "missing": "A cell is missing if it is empty, a usual mark such as NA, .a or #NULL!, or one of "
    "its column's marks in `missing`.",
    "number": "A feature with a `reader` gives (clip(value, low, high) − centre) / scale, or 0 if "
    "the cell is missing or unreadable. With `flags_missing`, a second input is 1 for such a cell.",
    "category": "A feature with `values` is one-hot over them, with one more input for any other. "
    "A cell is compared in NFKC, case-folded, with single spaces and no final full stop; a missing "
    "one is ''. With `shares`, each input but the last becomes (x − share) / √(share·(1 − share)).",
}
_KNOTS = (
    "A number with `knots` has one more input for each: 1 at that knot, 0 at the others, straight "
    "in between and level beyond them. All are 0 for a missing cell."
)
_EMBEDDINGS = (
    "Each of `embeddings` gives (vector − `centre`) / `scale`, where encoders.py makes the vector, "
    "and zeros for an empty cell. These inputs follow those of `features`, or replace a block's. "
    "An encoder of the kind `tokens` gives a text's token ids, cut or padded to its `length`, and "
    "takes an empty cell for an empty text."
)
_BY_GROUP = (
    "A row's group is its cells in `groups.columns`, joined by ' and '; an empty cell, or a mark "
    "such as ? or NA that is no group's name, is '(missing)'. Draw u uniformly from 0 to 1. From "
    "the group's entry in `groups.rules`, take the "
    "threshold `low` if u < `chance_above_low`, else `middle` if u < `chance_above_middle`, else "
    "`high`; for any other group take 0. The prediction is the second class if scores[1] − "
    "scores[0] exceeds that."
)
_BANDS = (
    " A number in a column of `groups.bands` stands for the name of its band. A cut starts a band."
)


def _without_path(encoder: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in encoder.items() if key != "folder"}
    return kept | ({"local": True} if "folder" in encoder else {})


def input_shape(stored: dict[str, Any]) -> tuple[int, ...]:
    """Return a row's shape, as the module takes it. Dense layers take an array as one flat row."""
    shape = shape_of(Encoding.from_json(stored["encoding"]).inputs)
    return (math.prod(shape),) if "sizes" in stored["model"] else shape


def require_exportable(stored: dict[str, Any]) -> None:
    """Refuse a kind of model that is never handed over, given the content of its model.json."""
    if "trees" in stored["model"]:
        raise FlDpError(
            "Boosted trees cannot be exported, even by force. They have no DP, and their splits "
            "lie at the training rows' own values. Use fl_dp.load_model to predict with them, or "
            "export a run of another model."
        )


def describe_inputs(stored: dict[str, Any]) -> dict[str, Any]:
    """Make the content of encoding.json from that of model.json. Only a classifier has classes."""
    require_exportable(stored)
    task, encoding = task_of_model(stored), stored["encoding"]
    classes = stored["classes"] if task.has_classes else None
    chosen = stored.get("decision", {}) if classes else {}
    decision, by_group = task.export_rule, {}
    if "threshold" in chosen:
        decision = "The prediction is the second class if scores[1] − scores[0] > `threshold`."
    if classes and (groups := stored.get("groups")):
        decision = _BY_GROUP + (_BANDS if groups.get("bands") else "")
        by_group["groups"] = _describe_groups(groups, chosen)
    if probabilities := bool(classes) and not stored["model"].get("hinge"):
        decision += " The scores' softmax gives probabilities."
    if "embeddings" in encoding:  # the folder of an encoder is a path on this machine
        named = [
            entry | {"encoder": _without_path(entry["encoder"])} for entry in encoding["embeddings"]
        ]
        encoding = encoding | {"embeddings": named}
    gives = "a score for each of `classes`" if classes else "(rows, outputs)"
    task_fields = {name: v for name, v in stored.get("task", {}).items() if name != "_target_"}
    rules, layers = _encoding_rules(encoding, gives) | {"decision": decision}, _layers(stored)
    if layers:
        rules["layers"] = _LAYERS
    return {
        "rules": rules,
        "pytorch": version("torch").partition("+")[0],  # the rest names a machine's own build
        "target": stored.get("target"),
        **({task.export_key: task_fields} if task.export_key else {}),
        "classes": classes,
        "positive": classes[-1] if classes and len(classes) == 2 else None,
        "probabilities": probabilities,
        "threshold": chosen.get("threshold"),
        **by_group,
        "input_shape": input_shape(stored),
        **layers,
        **encoding,
        "card": stored.get("card", {}),
    }


def _layers(stored: dict[str, Any]) -> dict[str, Any]:
    """Name a stack of dense layers as its weights do. Any other model gets no entries."""
    if not (sizes := stored["model"].get("sizes")):
        return {}
    names = [str(2 * place) for place in range(len(sizes) - 1)]  # an activation follows each
    return {"layers": names, "activation": stored["model"].get("activation", "relu")}


def _describe_groups(groups: dict[str, Any], chosen: dict[str, float]) -> dict[str, Any]:
    """Describe how a row's group is found, and each group's thresholds."""
    rules = {
        name: {part: chosen[f"{part}/{name}"] for part in GROUP_RULE} for name in groups["names"]
    }
    described = {"columns": groups["columns"], "rules": rules}
    if bands := groups.get("bands"):
        described["bands"] = {
            column: {"cuts": cuts, "names": band_names(cuts)} for column, cuts in bands.items()
        }
    return described


def _encoding_rules(encoding: dict[str, Any], gives: str) -> dict[str, Any]:
    """Pick the rules that explain this encoding. `gives` says what the model's outputs are."""
    rules: dict[str, Any]
    if "block" in encoding:
        takes = (
            "the numbers x of an array of `block.shape`, as (x − `block.centre`) / `block.scale`"
        )
        rules = {"model": _MODEL.format(gives=gives, takes=takes)}
    else:
        used = {feature.get("reader") for feature in encoding["features"]}
        rules = {
            "model": _MODEL.format(gives=gives, takes="those of `features`, in order"),
            **_OF_TABLES,
            "readers": {name: text for name, text in _READERS.items() if name in used},
        }
    if "embeddings" in encoding:
        rules["embeddings"] = _EMBEDDINGS
    if any("knots" in feature for feature in encoding["features"]):
        rules["knots"] = _KNOTS
    return rules
