"""What a report says before its results: what was run, and how to read the numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from fl_dp.config.jobs.setup import neutral_for
from fl_dp.config.params import read
from fl_dp.reporting.content import Section, Table
from fl_dp.reporting.options import FAMILIES
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.study import Study, caveats, in_order, split
from fl_dp.reporting.tables.metrics import tabulate
from fl_dp.reporting.words import MEANINGS, name_of
from fl_dp.tracking.experiment import kept_warnings
from fl_dp.tracking.runs import FAVOURABLE_TAG

_NOT_OF_ROWS = (
    *("privacy/", "training/", "decision/", "algorithm/", "constraint/", "noise/"),
    "classes_predicted",
)
_SAID_ELSEWHERE = re.compile(
    r"dataset(\.(path|target|positive|protected|log_counts|encoding))?"
    r"|epsilon|privacy\.delta|data\.fingerprint|job\.code|engine|method"
)
_UNITS = {"record": "one row of one client", "client": "one whole client"}
_MOST_VALUES = 12


def failed_audits(study: Study) -> list[Section]:
    if not (failed := [cell for cell in study.cells if "failed" in cell.verdicts]):
        return []
    caption = "A run of each of these did not go as it was accounted. Do not trust their ε."
    audits = [m for m in FAMILIES["audit"] if any(m in cell.metrics for cell in failed)]
    found = {metric: [cell.estimate(metric) for cell in failed] for metric in audits}
    return [Section("AUDIT FAILED", [tabulate("failed_audits", caption, failed, study, found)])]


def what_was_run(study: Study, missing: Sequence[str]) -> Section:
    tasks = split(study.cells, ["dataset", "dataset.target", "data.fingerprint"])
    lines = [
        *(("Data", _data(cells)) for cells in tasks),
        *(("Protected", _groups(own[0])) for own in split(study.cells, ["dataset.protected"])),
        *(("Privacy", text) for text in _privacy(study.cells)),
        ("Varied", _varied(study)),
        ("Fixed", _fixed(study.cells)),
        ("Seeds", _seeds(study)),
        ("Jobs", _jobs(study, missing)),
        *(("Audits", text) for text in _audits(study)),
        *(("Warning", text) for text in kept_warnings(study.store)),
    ]
    frame = pd.DataFrame([line for line in lines if line[1]], columns=["about", "this study"])
    return Section("What was run", [Table("study", "The study in brief.", frame, prose=True)])


def _listed(texts: Iterable[str]) -> str:
    values = sorted(set(texts) - {"null"}, key=lambda text: in_order(read(text)))
    rest = f" and {len(values) - _MOST_VALUES:,} more" * (len(values) > _MOST_VALUES)
    return ", ".join(values[:_MOST_VALUES]) + rest


def _data(cells: Sequence[Cell]) -> str:
    cell, tags = cells[0], cells[0].runs[0].tags
    words = [
        f"{cell['dataset']}{' (synthetic data)' * cell.synthetic}",
        f"from {cell['dataset.path']}" * bool(cell["dataset.path"]),
        f"predicting {cell['dataset.target']}",
        f"with {cell['dataset.positive']} as positive" * (cell["dataset.positive"] is not None),
        f"with {tags.get(FAVOURABLE_TAG)} as favourable" * (FAVOURABLE_TAG in tags),
        f"scored on {cell.rows.held_out:,} held-out rows" if cell.rows else "",
    ]
    return ", ".join(filter(None, words)) + "."


def _groups(cell: Cell) -> str:
    if "data.privileged" not in cell.runs[0].tags:
        return "Nothing, so there are no fairness metrics. Set dataset.protected."
    names = (m.removeprefix("fairness/tpr/") for m in cell.metrics if m.startswith("fairness/tpr/"))
    privileged = cell.tag("data.privileged")
    return f"{cell['dataset.protected']}: {_listed(names)}. The privileged group is {privileged}."


def _privacy(cells: Sequence[Cell]) -> Iterator[str]:
    kinds: dict[tuple[str, str, str], list[Cell]] = {}
    for cell in (cell for cell in cells if cell.private):
        kind = (
            cell.settings["privacy.delta"],
            cell.tag("privacy.unit"),
            cell.tag("privacy.guarantee"),
        )
        kinds.setdefault(kind, []).append(cell)
    for (delta, unit, guarantee), own in kinds.items():
        budgets = _listed(f"{c['epsilon'] or c.values('privacy/epsilon').max():g}" for c in own)
        yield (
            f"ε = {budgets} at δ = {delta}, for {_UNITS.get(unit, unit)} over a whole run."
            + " This ε is nominal: no proof covers it." * (guarantee == "nominal")
            + " A person with k rows gets kε."
            * any(c["dataset.person"] is not None and unit == "record" for c in own)
        )
    if not kinds:
        yield "None: every run is without DP."


def _varied(study: Study) -> str:
    each = (
        f"{key}: {_listed(c.settings.get(key, 'null') for c in study.cells)}" for key in study.axes
    )
    return "; ".join(each) or "Nothing, or only the seed."


def _fixed(cells: Sequence[Cell]) -> str:
    """Those that have one value wherever they apply, but for the neutral ones."""
    values: dict[str, set[str]] = {}
    for key, text in (
        item for cell in cells for item in cell.settings.items() if item[1] != "null"
    ):
        values.setdefault(key, set()).add(text)
    fixed = {key: texts.pop() for key, texts in values.items() if len(texts) == 1}
    neutral = neutral_for(fixed)
    told = {
        key: text
        for key, text in fixed.items()
        if text not in (neutral.get(key), "{}", "none", "false")
        and not _SAID_ELSEWHERE.fullmatch(key)
    }
    return ", ".join(f"{key}={told[key]}" for key in sorted(told, key=lambda k: ("." in k, k)))


def _seeds(study: Study) -> str:
    runs = [run for cell in study.cells for run in cell.runs]
    seeded = _listed(run.params["seed"] for run in runs)
    words = [
        seeded and f"{seeded}. A seeded run is a simulation, since its seed reveals the noise."
    ]
    words += ["Some runs took fresh entropy."] * any(run.params["seed"] == "null" for run in runs)
    if any(cell.by_split for cell in study.cells):
        splits = _listed(run.params["dataset.split_seed"] for run in runs)
        words.append(f"The results are pooled over dataset.split_seed {splits}.")
    return " ".join(filter(None, words))


def _jobs(study: Study, missing: Sequence[str]) -> str:
    finished, notes = int((study.table["status"] == "FINISHED").sum()), caveats(study.cells)
    return (
        f"{finished:,} of {len(study.table):,} runs finished, in {len(study.cells):,} setting(s). "
        + (
            f"{len(missing):,} planned job(s) have no run"
            if missing
            else "No planned job is missing"
        )
        + "; see Gaps" * bool(missing or finished < len(study.table))
        + "."
        + f" Some runs are marked: {notes}." * bool(notes)
    )


def _audits(study: Study) -> list[str]:
    counts = Counter(verdict for cell in study.cells for verdict in cell.verdicts)
    tally = ", ".join(f"{verdict}: {count:,}" for verdict, count in sorted(counts.items()))
    meaning = " An audit without power could have missed a fault." * ("no power" in counts)
    return [f"Audited runs, by verdict. {tally.capitalize()}.{meaning}"] if counts else []


def how_to_read(study: Study) -> Section:
    present = {"/".join(metric.split("/")[:2]) for cell in study.cells for metric in cell.metrics}
    lines = [
        (name_of(f"{metric}/GROUP" if _of_groups(metric, study) else metric), meaning)
        for metric, meaning in MEANINGS.items()
        if metric in present
    ]
    frame = pd.DataFrame(lines, columns=["metric", "meaning"])
    table = Table("metrics", "What each metric means.", frame, prose=True)
    return Section("Metrics", [table, _about_intervals(study), *_about_chance(study)])


def _of_groups(metric: str, study: Study) -> bool:
    return all(metric not in cell.metrics for cell in study.cells)


def _about_intervals(study: Study) -> str:
    text = (
        "Metrics are those of the last round, on held-out rows. Bars, ± and brackets give the 95% "
        "interval of the mean, over the seeds and the held-out rows together. With one seed, it "
        "covers the rows alone."
    )
    if lacking := sum(not cell.covers_rows("accuracy") for cell in study.cells):
        text += f" For {lacking:,} settings the predictions are gone, so it covers the seeds alone."
    seeds_only = {
        re.sub(r"^(validation|audit)/.*", r"\1/...", metric)
        for cell in study.cells
        for metric in cell.metrics
        if cell.covers_rows("accuracy")
        and not (cell.covers_rows(metric) or metric.startswith(_NOT_OF_ROWS))
        and cell.values(metric).notna().any()
    }
    named = f" For these metrics it covers the seeds alone: {', '.join(sorted(seeds_only))}."
    return text + named * bool(seeds_only)


def _about_chance(study: Study) -> list[str]:
    sizes = [cell.rows.groups for cell in study.cells if cell.rows and cell.rows.groups]
    small = ", ".join(dict.fromkeys(name for each in sizes for name in each.too_small()))
    floor = (
        "The chance in the held-out rows alone opens gaps between groups. A column that ends in "
        '"if fair" gives the gap that a model with the same rates in every group would show on '
        "these rows, on average."
    )
    return (
        [floor + f" These groups are too small to judge: {small}." * bool(small)] if sizes else []
    )
