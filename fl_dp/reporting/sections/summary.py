"""What a report says before its results: what was run, and how to read the numbers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from fl_dp.evaluation.histograms import ERROR_PREFIX
from fl_dp.federated.trust import trust_label
from fl_dp.reporting.content import Section, Table
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.estimates import OF_THE_RUN
from fl_dp.reporting.runs.grouping import (
    TASK,
    distinct_values,
    group_by,
    listed_values,
    split,
    varying,
    without_baselines,
)
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import joined, listed, plural
from fl_dp.reporting.words import TRUSTS, known_metrics, metrics_in, name_of
from fl_dp.tracking.formats import neutral_params
from fl_dp.tracking.params import spell
from fl_dp.tracking.runs import ENDED_EARLY_TAG, FAVOURABLE_TAG

# The settings that other lines of the summary give, so that the list of fixed ones omits them.
_SAID_ELSEWHERE = re.compile(
    r"dataset(\.(path|target|event|positive|protected|log_counts|encoding))?"
    r"|epsilon|privacy\.delta|data\.fingerprint|job\.code|engine|method"
)
_VERDICT_WORDS = {"no power": "had too weak an attack to tell"}
UNITS = {"record": "any one row", "person": "any one person", "client": "any one whole client"}
_NOISE_AND_ROWS = (
    "On real sites, metrics are estimated from noisy histograms of the held-out rows. The "
    "intervals of {} cover that noise and the chance in the rows. Any other covers only the noise."
)
_NOISE_ONLY = (
    "On real sites, metrics are estimated from noisy histograms of the held-out rows, and their "
    "intervals cover only that noise. The histograms' bins lower an AUC or a C-index a little."
)


def _ended_early(study: Study) -> list[str]:
    """Write a sentence on each run that was finished before its last round."""
    rounds_done = (run.tags.get(ENDED_EARLY_TAG) for cell in study.cells for run in cell.runs)
    return [
        f"A run was finished after {rounds} rounds, without recalibration or scores."
        for rounds in rounds_done
        if rounds
    ]


def failed_audits(study: Study) -> Section:
    """Make the section that warns of settings whose audit failed. It is empty if none did."""
    failed = [cell for cell in study.cells if "failed" in cell.verdicts]
    table = TableBuilder.for_cells(failed, study)
    for metric in metrics_in("audit"):
        if any(metric in cell.metrics for cell in failed):
            table.add_estimates(metric, name_of(metric), [cell.estimate(metric) for cell in failed])
    caption = "An attack showed that these settings leak more than planned. Do not trust their ε."
    return Section("AUDIT FAILED", [table.build("failed_audits", caption)] if failed else [])


def what_was_run(study: Study, missing: Sequence[str]) -> Section:
    """Make the section on the study's data, privacy, settings and jobs."""
    baselines = dict.fromkeys(cell.baseline for cell in study.cells if cell.baseline)
    lines = [
        *(line for cells in split(study.cells, TASK) for line in _about_data(cells)),
        *(("Privacy", text) for text in _privacy(study.cells)),
        ("Varied", _varied(study)),
        ("Baselines", "; ".join(baselines)),
        ("Seeds", _seeds(study)),
        ("Jobs", _jobs(study, missing)),
        ("Real sites", _real_sites(study)),
        *(("Ended early", text) for text in _ended_early(study)),
        ("Audits", _audits(study)),
        *(("Warning", text) for text in study.warnings),
    ]
    frame = pd.DataFrame([line for line in lines if line[1]], columns=["about", "this study"])
    shown = frame.copy()
    frame.loc[len(frame)] = "Fixed", _fixed(study.cells)
    caption = "The study in brief. The CSV file also lists the settings that did not vary."
    return Section("What was run", [Table("study", caption, frame, shown, prose=True)])


def _about_data(cells: list[Cell]) -> Iterator[tuple[str, str]]:
    """Yield the summary's lines on one task's data and groups, each as a heading and a text."""
    yield "Data", _data(cells[0])
    yield from (("Groups", _groups(alike[0])) for alike in split(cells, ["dataset.protected"]))


def _data(cell: Cell) -> str:
    """Describe a cell's dataset, target and held-out rows in one sentence."""
    path = cell["dataset.path"]
    positive = cell["dataset.positive"]
    entry, competing = cell["dataset.entry"], cell["dataset.competing"]
    favourable = cell.runs[0].tags.get(FAVOURABLE_TAG)
    text = joined(
        cell.title(["dataset"]) + (" (synthetic data)" if cell.synthetic else ""),
        f"from {path}" if path else "",
        f"predicting {cell['dataset.target']}",
        "" if cell["dataset.event"] is None else f"the time to the event {cell['dataset.event']}",
        "" if entry is None else f"with follow-up from {entry}",
        "" if competing in (None, "[]") else f"with {competing} as competing events",
        "" if positive is None else f"with {positive} as the positive class",
        "" if favourable is None else f"with {favourable} as the outcome that people want",
        f"scored on {cell.rows.held_out:,} held-out rows" if cell.rows else "",
        "each by a model that was trained without its fold" if cell["dataset.folds"] else "",
    )
    return f"{text}."


def _groups(cell: Cell) -> str:
    """Say between which groups a cell's fairness is measured."""
    if "data.privileged" not in cell.runs[0].tags:
        return "No column is named in dataset.protected, so fairness is not measured."
    of_groups = (metric for metric in cell.metrics if re.match("fairness/.*?/", metric))
    names = (metric.split("/", 2)[2] for metric in of_groups)
    privileged = cell.tag("data.privileged")
    return (
        f"Fairness is measured between the groups of {cell['dataset.protected']}: "
        f"{listed_values(names)}. Ratios are relative to {privileged}."
    )


def _privacy(cells: Sequence[Cell]) -> Iterator[str]:
    """Write a paragraph for each kind of guarantee: its budgets, δ, unit and trust."""

    def kind(cell: Cell) -> tuple[str, str, str, str]:
        return (
            cell.settings["privacy.delta"],
            cell.tag("privacy.unit"),
            "nominal" if cell.tag("privacy.guarantee") == "nominal" else "",
            _trust(cell),
        )

    private = [cell for cell in cells if cell.private]
    for alike in group_by(private, kind):
        delta, unit, guarantee, trust = kind(alike[0])
        budgets = listed_values(cell.budget.removeprefix("ε = ") for cell in alike)
        text = (
            f"ε = {budgets}, with δ = {delta}. A smaller ε is more private. It covers a whole run, "
            f"and protects {UNITS.get(unit, unit)}. {trust}"
        )
        if guarantee == "nominal":
            text += " This ε is nominal: no proof covers it."
        if unit == "record" and any(cell["dataset.person"] is not None for cell in alike):
            text += " A person with k rows gets kε."
        yield text
    if not private:
        yield "None: every run is without DP."


def _trust(cell: Cell) -> str:
    """Explain whom a private cell's ε assumes to be trusted."""
    text = TRUSTS.get(cell.trust, f"It assumes {trust_label(cell.trust)}.")
    if cell.trust == "secure_sum":
        text += (
            f" That holds if at most {plural(cell['trust.colluders'], 'client')} may join the "
            f"server in an attack, and {cell['trust.dropouts'] or 'none'} may drop out."
        )
    return text


def _varied(study: Study) -> str:
    """List the settings that were varied, with their values. Baselines do not count."""
    cells = without_baselines(study.cells)
    values = distinct_values(cell.settings for cell in cells)
    varied = (f"{key}: {listed_values(values.get(key, ()))}" for key in varying(cells, study.axes))
    return "; ".join(varied) or "Nothing, or only the seed."


def _fixed(cells: Sequence[Cell]) -> str:
    """List the settings that have one value wherever they apply, unless it has no effect."""
    values = distinct_values(cell.settings for cell in cells)
    fixed = {key: texts.pop() for key, texts in values.items() if len(texts) == 1}
    for alike in split(cells, TASK):  # one dataset's own settings are not the study's
        of_task = distinct_values(cell.settings for cell in alike)
        fixed = {
            key: text
            for key, text in fixed.items()
            if key in of_task or not key.startswith("dataset.")
        }
    neutral = neutral_params(fixed)
    shown = {
        key: text
        for key, text in fixed.items()
        if text not in (neutral.get(key), "{}", "none", "false")
        and not _SAID_ELSEWHERE.fullmatch(key)
    }
    top_level_first = sorted(shown, key=lambda key: ("." in key, key))
    return ", ".join(f"{key}={shown[key]}" for key in top_level_first)


def _seeds(study: Study) -> str:
    """Say which seeds the runs had, and whether any used secret noise."""
    runs = [run for cell in study.cells for run in cell.runs]
    seeds = [run.params["seed"] for run in runs]
    words = []
    if seeded := listed_values(seeds):
        words.append(
            f"{seeded}. A run with a seed is a simulation: anyone who knows the seed knows its "
            "noise. To get a model that can be handed over, use the export command."
        )
    if "null" in seeds:
        words.append(f"{'Some runs' if seeded else 'None. The runs'} used secret noise.")
    if any(cell.by_split for cell in study.cells):
        splits = listed_values(run.params["dataset.split_seed"] for run in runs)
        words.append(f"The results are pooled over dataset.split_seed {splits}.")
    return " ".join(words)


def _jobs(study: Study, missing: Sequence[str]) -> str:
    """Say how many runs finished, and how many planned jobs never started."""
    total = len(study.table)
    finished = int((study.table["status"] == "FINISHED").sum())
    text = f"{finished:,} of {plural(total, 'run')} finished."
    if missing:
        text += f" {plural(len(missing), 'planned job')} did not start."
    if missing or finished < total:
        text += ' They are listed under "Missing results".'
    if any(cell.synthetic for cell in study.cells):
        text += " Some runs are on synthetic data."
    return text


def _real_sites(study: Study) -> str:
    """Say what the intervals of runs on real sites cover, if there are any such runs."""
    if not any(cell.on_real_sites for cell in study.cells):
        return ""
    with_rows = [name_of(name) for name in known_metrics() if ERROR_PREFIX + name in study.metrics]
    return _NOISE_AND_ROWS.format(listed(with_rows)) if with_rows else _NOISE_ONLY


def _audits(study: Study) -> str:
    """Count the audits' verdicts in a sentence, which is empty if no run was audited."""
    counts = Counter(verdict for cell in study.cells for verdict in cell.verdicts)
    if not counts:
        return ""
    tally = [
        f"{count:,} {_VERDICT_WORDS.get(verdict, verdict)}"
        for verdict, count in sorted(counts.items())
    ]
    text = f"Of the runs that were attacked to test their ε, {listed(tally)}."
    if "no power" in counts:
        text += " An attack that is too weak could have missed a fault."
    return text


def how_to_read(study: Study) -> Section:
    """Make the section that explains the intervals, and what each metric means."""
    metrics = study.metrics
    present = {"/".join(metric.split("/")[:2]) for metric in metrics}
    lines = [
        (name_of(name if name in metrics else f"{name}/GROUP"), metric.meaning)
        for name, metric in known_metrics().items()
        if name in present
    ]
    frame = pd.DataFrame(lines, columns=["metric", "meaning"])
    table = Table("metrics", "What each metric means.", frame, prose=True)
    paragraphs = [_about_intervals(study), *_about_chance(study)]
    if horizons := {cell.task.last_horizon for cell in study.cells} - {None}:
        paragraphs.append(
            "The C-index, the Brier score and calibration are those of the risk by the last "
            f"horizon, {listed_values(map(spell, horizons))}. The CSV files have every horizon."
        )
    return Section("How to read the numbers", [*paragraphs, table], folded=True)


def _about_intervals(study: Study) -> str:
    """Explain which kinds of chance the intervals cover, and where they cover fewer."""
    text = (
        "Every metric is that of the final model, on held-out rows that it was not trained on. "
        "Bars, ± and brackets show a 95% interval. It covers two kinds of chance: in training, "
        "which varies with the seed, and in which rows were held out. With one seed, it covers "
        "only the second."
    )
    simulated = [cell for cell in study.cells if not cell.on_real_sites]
    if lacking := sum(not cell.covers_rows(cell.headline) for cell in simulated):
        text += f" For {plural(lacking, 'setting')} without predictions, it covers only the first."
    if len(simulated) < len(study.cells):
        text += f" {_real_sites(study)}"
    seeds_only = {
        re.sub(r"^(validation|audit)/.*", r"\1/...", metric)
        for cell in study.cells
        for metric in cell.metrics
        if cell.covers_rows(cell.headline)
        and not (cell.covers_rows(metric) or metric.startswith(OF_THE_RUN))
        and cell.values(metric).notna().any()
    }
    if seeds_only - {"loss"}:  # no table shows the loss unless it is asked for
        text += f" For these metrics it covers only the seeds: {', '.join(sorted(seeds_only))}."
    return text


def _about_chance(study: Study) -> list[str]:
    """Explain the gaps that groups show by chance. There is no paragraph without groups."""
    sizes = [cell.rows.groups for cell in study.cells if cell.rows and cell.rows.groups]
    small = ", ".join(dict.fromkeys(name for groups in sizes for name in groups.too_small()))
    text = (
        "Even a perfectly fair model shows gaps between groups, by chance. A column that ends in "
        '"by chance alone" gives the mean gap that such a model would show on these rows. A gap '
        "near that figure is no evidence of unfairness."
    )
    if small:
        text += f" These groups are too small to judge: {small}."
    return [text] if sizes else []
