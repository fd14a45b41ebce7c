"""README.md of an export: a model card, and then how to score rows.

Users' names stand only in blocks of code, with their line breaks escaped, so that none is read as
Markdown or HTML.
"""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from fl_dp.data.encoding.features import Category, Encoding, Feature
from fl_dp.data.encoding.misfits import examined_features, range_in_words
from fl_dp.evaluation.histograms import ERROR_PREFIX, Z_95
from fl_dp.evaluation.metrics import metric_of
from fl_dp.evaluation.risks import BRIER, MEAN_ERROR, SLOPE
from fl_dp.evaluation.utility import ACCURACY, F1
from fl_dp.evaluation.validation import curve_in
from fl_dp.exporting.script import COPIED

About = dict[str, Any]  # the content of encoding.json

_LIBRARIES = {
    "hashed": "scikit-learn",
    "text": "sentence-transformers",
    "tokens": "transformers",
    "image": "transformers with Pillow",
}
_FILES = {
    "privacy.md": "says what protects the training rows, and what does not.",
    "score.py": "scores a file of rows. It has a `--help`.",
    "score.R": "does the same in base R.",
    "encoding.json": "has this card's numbers, and says how a row becomes the model's inputs.",
    "weights.npz": "has the weights as plain arrays, which load without pickle.",
    "model.pt2": "is the model as a `torch.export` program, written by PyTorch {pytorch}. "
    "**Loading it runs pickle**, which can run any code, so load it only if you trust its source.",
    "coefficients.csv": "has the model's coefficients, in the columns' own units.",
    "curves.csv": "has each number's curve, as points to join by straight lines.",
    "effects.csv": "has each term's effect, with a 95% interval.",
}
_OF_THE_USUAL_THRESHOLD = {ACCURACY.name, F1.name}
_OF_PROBABILITIES = {BRIER.name, SLOPE.name, MEAN_ERROR.name}


def readme(about: About, files: Collection[str]) -> str:
    """Write the page, for a folder that has these other `files`."""
    sections = {
        "What it predicts": _outcome(about),
        "What it reads": _columns(about),
        "How well it does": _scores(about),
        "Scoring rows": _usage(about, files),
        "Files": [_files(about, files)],
    }
    paragraphs = ["# A trained model"]
    for title, of_section in sections.items():
        paragraphs += [f"## {title}", *of_section]
    return "\n\n".join(paragraphs) + "\n"


def _quoted(value: object) -> str:
    """Spell a user's text, or a list of them, on one line."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def _block(lines: Sequence[str]) -> str:
    return "\n".join(f"    {line}".rstrip() for line in lines)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """Lay out a table as a block of code."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return _block(["  ".join(map(str.ljust, row, widths)) for row in rows])


def _outputs(about: About) -> str:
    """Say what score.py prints for a row."""
    if "times" in about:
        return "risk of the event by each of several times"
    if "quantity" in about:
        return "predicted value"
    if not about["classes"]:
        return "raw outputs"
    return "predicted class and probabilities" if about["probabilities"] else "predicted class"


def _outcome(about: About) -> Iterator[str]:
    card = about["card"]
    facts = {
        "outcome": about["target"],
        "classes": about["classes"],
        "positive": about["positive"],
        "unit": card.get("units", {}).get(about["target"]),
        "times": [float(f"{end:.10g}") for end in about.get("times", {}).get("ends", ())],
    }
    if lines := [f"{name}: {_quoted(value)}" for name, value in facts.items() if value]:
        yield _block(lines)
    size = f" It was trained on about {card['size']:,} {card['size_of']}." if "size" in card else ""
    yield f"The model gives each row's {_outputs(about)}.{size}"


def _columns(about: About) -> Iterator[str]:
    encoding, card = Encoding.from_json(about), about["card"]
    if encoding.block:
        yield f"Each row is an array of the shape {list(encoding.block.shape)}."
        return
    rows = [("column", "unit", "values")]
    for feature in examined_features(encoding):
        unit = card.get("units", {}).get(feature.column)
        values = _values(feature, card)
        if marks := encoding.missing.get(feature.column):
            values += f"; missing if {_quoted(marks)}"
        rows.append((_quoted(feature.column), _quoted(unit) if unit else "", values))
    for embedding in encoding.embeddings:
        kind = "an image's path" if embedding.encoder["kind"] == "image" else "any text"
        rows.append((_quoted(embedding.column), "", kind))
    yield _aligned([row for row in rows if len(rows) > 1])
    if not all(isinstance(feature, Category) for feature in encoding.features):
        yield (
            "A number outside its range counts as the nearer end. An undeclared range is "
            "rough, and may leave out the rarest values. Where no unit is given, ask the model's "
            "author."
        )
    if any(isinstance(feature, Category) for feature in encoding.features):
        yield (
            "**What was merged:** all the values that a column does not list count as one, so the "
            "model cannot tell them apart. Unless the list was declared, they include any that "
            "were too rare to show, and naming those would give rows away."
        )


def _values(feature: Feature, card: dict[str, Any]) -> str:
    """Give a column's range or its categories, and say if the settings declared them."""
    if isinstance(feature, Category):
        values = f"{_quoted([name for name in feature.names if name])}, others merged"
    elif feature.reader == "year":
        values = f"dates in the years {range_in_words(feature)}"
    else:
        values = range_in_words(feature)
    return f"{values} (declared)" if feature.column in card.get("declared", ()) else values


def _scores(about: About) -> Iterator[str]:
    stored = about["card"].get("scores", {})
    scores = {name: math.nan if value is None else value for name, value in stored.items()}
    names = {name for name in scores if ERROR_PREFIX + name in scores}
    if about["threshold"] is not None or "groups" in about:
        names -= _OF_THE_USUAL_THRESHOLD
    if has_margins := about["classes"] and not about["probabilities"]:
        names -= _OF_PROBABILITIES
    if not names:
        yield "No scores were released with this model. Test it on rows of your own."
        return
    table = ["| Metric | Estimate | 95% interval |", "|---|---|---|"]
    table += [_score(name, scores) for name in scores if name in names]
    yield "\n".join(table)
    if (curve := curve_in(scores)) and not has_margins:
        table = ["| Predicted risk | Observed risk | 95% interval |", "|---|---|---|"]
        table += [
            f"| {p:.3f} | {seen:.3f} | {low:.3f} to {high:.3f} |" for p, seen, low, high in curve
        ]
        yield "\n".join(table)
    yield (
        "These come from noisy counts of held-out rows, which the model was not trained on, and "
        "`privacy.md` covers them. Each interval allows for the noise and for the chance in those "
        "rows. Rows from another place or time may give other results."
    )


def _score(name: str, scores: dict[str, float]) -> str:
    """Write a metric's line of the table."""
    metric, value, half = metric_of(name), scores[name], Z_95 * scores[ERROR_PREFIX + name]
    if math.isnan(value + half):
        return f"| {metric.label} | The noisy counts cannot tell | |"
    low, high = max(value - half, metric.limits[0]), min(value + half, metric.limits[1])
    return f"| {metric.label} | {value:z.3f} | {low:z.3f} to {high:z.3f} |"


def _usage(about: About, files: Collection[str]) -> Iterator[str]:
    file = "rows.npy" if "block" in about else "rows.csv"
    needs = ["NumPy", "pandas"] if "layers" in about else ["NumPy", "pandas", "PyTorch"]
    encoders = [entry["encoder"] for entry in about.get("embeddings", ())]
    kinds = {encoder["kind"] for encoder in encoders}
    needs += [library for kind, library in _LIBRARIES.items() if kind in kinds]
    commands = [f"python score.py {file} > scores.csv"]
    if "score.R" in files:
        commands.append(f"Rscript score.R {file} > scores.csv")
    yield _block(commands)

    notes = [f"`score.py` needs {', '.join(needs[:-1])} and {needs[-1]}."]
    if "layers" not in about:
        notes.append("It loads `model.pt2`, which runs pickle.")
    notes.append("The results are in the order of the rows.")
    if "groups" in about:
        notes.append("Thresholds by group leave some rows to chance; `--seed=1` repeats a result.")
    if "groups" in about and "block" in about:
        notes.append("Give an `.npz` file: the rows as `inputs`, and each of `groups.columns`.")
    elif "groups" in about:
        notes.append("The rows also need the `groups.columns` of `encoding.json`.")
    if "image" in kinds and "block" not in about:
        notes.append(f"An image's path is relative to `{file}`.")
    if any(encoder.get("local") for encoder in encoders):
        notes.append(
            "Its encoder is not on the hub; give the folder that holds it as `--encoders`."
        )
    yield " ".join(notes)
    if about["features"]:
        yield (
            "Give raw cells, under a header with the names above. Scoring stops if a column "
            "plainly does not fit, as with another unit or a code such as -999. The last column, "
            "`warning`, marks single rows that are out of range. A few rows cannot show a wrong "
            "unit, so read that column."
        )


def _files(about: About, files: Collection[str]) -> str:
    lines = [
        f"- `{name}` {meaning.format(pytorch=about['pytorch'])}"
        for name, meaning in _FILES.items()
        if name in files or name == "privacy.md"
    ]
    copies = ", ".join(f"`{name}.py`" for name in COPIED.values())
    lines.append(f"- {copies} are fl_dp's own code for reading rows, which `score.py` imports.")
    return "\n".join(lines)
