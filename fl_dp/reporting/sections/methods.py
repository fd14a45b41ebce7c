"""A paragraph on how the study was done, written from its stored runs for a paper's methods."""

from collections.abc import Iterator, Sequence

from fl_dp.evaluation.bootstrap import REPLICATES
from fl_dp.reporting.content import Section
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import in_order, without_baselines
from fl_dp.reporting.runs.predictions import read_artifact
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.sections.opening import in_a_sentence
from fl_dp.reporting.sections.summary import UNITS
from fl_dp.reporting.text import listed, plural, some_of
from fl_dp.reporting.words import name_of, value_name
from fl_dp.tracking.params import read

_ACCOUNTANTS = {"pld": "privacy loss distributions", "rdp": "Rényi DP"}
_TRUSTS = {
    "local": "added by each client",
    "secure_sum": "shared among the clients under a secure sum",
    "server": "added by a trusted server",
}
_TRAINING = {
    "training.batch_size": "batch size",
    "training.local_epochs": "local epochs in a round",
    "training.local_steps": "local steps in a round",
    "training.lr": "learning rate",
    "training.momentum": "momentum",
    "training.l2": "L2 penalty",
    "training.average": "share of the last rounds whose models were averaged",
    "privacy.clip_norm": "clip norm",
    "model.hidden": "hidden units",
}


def methods_section(study: Study) -> Section:
    """Make the section with the paragraph on methods."""
    cells = without_baselines(study.cells)
    versions = (run.tags.get("version", "") for cell in study.cells for run in cell.runs)
    sentences = [
        in_a_sentence(study),
        *_training(cells),
        *_privacy([cell for cell in cells if cell.private]),
        *_evaluation(study),
        f"The study was run with fl_dp {some_of(filter(None, versions), 'and')}".strip() + ".",
    ]
    return Section("Methods", [" ".join(sentences)])


def _values(cells: Sequence[Cell], key: str) -> str:
    """List the values that a setting had when the cells ran. Of many numbers, give the range."""
    texts = {cell.as_run.get(key, "null") for cell in cells} - {"null"}
    ordered = sorted(texts, key=lambda text: in_order(read(text)))
    if len(ordered) > 3 and all(isinstance(read(text), int | float) for text in ordered):
        return f"{ordered[0]} to {ordered[-1]}"
    return some_of(value_name(key, text) for text in ordered)


def _taking_steps(cells: Sequence[Cell]) -> list[Cell]:
    """Leave out Newton's method, which makes noisy sums of its own and takes no local steps."""
    return [cell for cell in cells if cell["algorithm"] != "newton"]


def _training(cells: Sequence[Cell]) -> Iterator[str]:
    """Give the settings of training that had an effect, and say how any were chosen."""
    values = {name: _values(_taking_steps(cells), key) for key, name in _TRAINING.items()}
    stated = [f"{name} {text}" for name, text in values.items() if text not in ("", "0", "auto")]
    if stated:
        yield f"The settings of training were: {'; '.join(stated)}."
    if tuned := [name_of(key) for cell in cells for key in cell.chosen]:
        yield f"The {some_of(tuned, 'and')} were chosen by a grid search on validation rows."
    for key, usual in (("constraint", "none"), ("decision", "argmax")):
        if unusual := [cell for cell in cells if cell[key] not in (None, usual)]:
            share = "The runs" if len(unusual) == len(cells) else "Some runs"
            yield f"{share} used the {_values(unusual, key)}."


def _privacy(cells: Sequence[Cell]) -> Iterator[str]:
    """State the guarantee of the private cells, and what it rests on."""
    if not cells:
        return
    units = some_of(UNITS.get(unit, unit) for unit in (c.tag("privacy.unit") for c in cells))
    trusts = some_of(_TRUSTS.get(cell.trust, f"under {cell.trust}") for cell in cells)
    means = _values(_taking_steps(cells), "mechanism") or "noisy sums over the rows"
    yield (
        f"Privacy came from {means}, with the noise {trusts}. Each ε covers one whole run and "
        f"protects {units}, with δ = {_values(cells, 'privacy.delta')}."
    )
    accountants = (_ACCOUNTANTS.get(cell["privacy.accountant"], "") for cell in cells)
    if named := some_of(filter(None, accountants)):
        yield f"The budget was accounted with {named}."
    if "calibration" in _purposes(cells[0]):
        yield "Part of it paid for noisy counts, from which the predictions were recalibrated."
    if any("nominal ε" in cell.flags for cell in cells):
        nominal = _values([cell for cell in cells if "nominal ε" in cell.flags], "mechanism")
        yield f"The ε of {nominal} is nominal: no proof covers it."
    if any("made" in cell.forecasts for cell in cells):
        yield (
            "As a release would, the private runs estimated their schema (the columns' ranges and "
            "categories) under DP."
        )
    if any(cell.seeded for cell in cells):
        yield "The noise was seeded, so the runs are simulations and no model was released."


def _purposes(cell: Cell) -> set[str]:
    """Read what a cell's budget was spent on. It is empty if the run's ledger is gone."""
    privacy = read_artifact(cell.store, cell.runs[0], "privacy.json") or {}
    return {purpose for entry in privacy.get("ledger", ()) for purpose in entry.get("purposes", ())}


def _evaluation(study: Study) -> Iterator[str]:
    """Say on which rows the models were scored, beside which baselines, and with what intervals."""
    cells = without_baselines(study.cells)
    if baselines := list(dict.fromkeys(cell.baseline for cell in study.cells if cell.baseline)):
        yield f"Baselines were also run ({'; '.join(baselines)})."
    if any(cell.on_real_sites for cell in cells):
        yield "The metrics were estimated from noisy histograms of the sites' held-out rows."
        return
    sizes = some_of(f"{cell.rows.held_out:,}" for cell in cells if cell.rows)
    rows = f"{sizes} held-out rows".strip()
    if folds := _values(cells, "dataset.folds"):
        scheme = "leaving out one site at a time" if folds == "clients" else f"in {folds} folds"
        rows = f"{sizes} rows by cross-validation, {scheme}".strip()
    seeds = sorted({len({run.params["seed"] for run in cell.runs}) for cell in cells})
    runs = plural(seeds[0], "seed") if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]} seeds"
    yield f"The models were scored on {rows}, with {runs} for each setting."
    sources = []
    if seeds[-1] > 1 and not any(cell.by_split for cell in cells):
        sources.append("Student's t over the seeds")
    if any(cell.by_split for cell in cells):
        sources.append("Student's t over the splits")
    if any(cell.covers_rows(cell.headline) for cell in cells):
        sources.append(f"a Bayesian bootstrap of the scored rows with {REPLICATES:,} replicates")
    if sources:
        added = ", added in quadrature" if len(sources) > 1 else ""
        yield f"The 95% intervals come from {listed(sources)}{added}."
    if study.counterparts:
        yield "Differences between settings are paired by seed and by row."
