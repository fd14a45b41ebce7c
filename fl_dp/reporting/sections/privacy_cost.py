"""What each budget costs, against the same setting without DP."""

from dataclasses import replace

from fl_dp.config.params import label
from fl_dp.evaluation.intervals import Estimate, estimate
from fl_dp.reporting.content import Section, Table
from fl_dp.reporting.options import Choices
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.study import Study, varying
from fl_dp.reporting.tables.metrics import tabulate
from fl_dp.reporting.words import ODDS, name_of

_METRICS = ("roc_auc", "accuracy", "f1", ODDS)
_MOST_SENTENCES = 6
_ONE_SEED = " With one seed, this leaves out the chance in training; add 'seed=range(5)'."
_ADVICE = (
    "Run the same sweep with baselines=true. That adds training without DP, centralised training "
    "and each client alone, and reruns nothing."
)


def cost_of_privacy(study: Study, choices: Choices) -> list[Section]:
    private = [cell for cell in study.cells if cell.private]
    plain = [cell for cell in study.cells if cell["mechanism"] == "none"]
    plain += [c for c in study.cells if not c.private and c["mechanism"] == "dpsgd"]
    keys = study.axes_without_names
    pairs = {cell: base for cell in private if (base := _baseline(cell, plain, keys))}
    section = Section("What privacy costs")
    if pairs:
        own = {cell: base for cell, base in pairs.items() if not cell.baseline}
        section.findings.append(_in_words(own or pairs, study.axes))
        section.parts.append(_table(pairs, study, choices.columns or _METRICS))
    if lacking := len(private) - len(pairs):
        advice = "Add inf to epsilon." if "method" in study.axes else _ADVICE
        (section.parts if pairs else section.findings).append(
            f"{lacking:,} of the {len(private):,} private settings have no run without DP to be "
            f"compared with. {advice}"
        )
    section.findings.extend(_guessing(study))
    return [section] if private else []


def _of_privacy(key: str) -> bool:
    return key in ("epsilon", "method") or key.startswith(
        ("mechanism", "privacy.", "audit", "job.code")
    )


def _differences(cell: Cell, base: Cell) -> dict[str, str]:
    """The baseline's other settings that are not the cell's, such as a default that follows DP."""
    theirs = base.as_run.items()
    return {k: text for k, text in theirs if not _of_privacy(k) and cell.as_run.get(k) != text}


def _baseline(cell: Cell, plain: list[Cell], axes: list[str]) -> Cell | None:
    """Of those at the cell's place on the other axes, the one that differs least."""
    place = [key for key in (*axes, "data.fingerprint") if not _of_privacy(key)]
    alike = [base for base in plain if all(base[key] == cell[key] for key in place)]
    return min(alike, key=lambda base: len(_differences(cell, base)), default=None)


def change(cell: Cell, base: Cell, metric: str) -> Estimate:
    """Seed by seed, and on the same reweightings of the rows. Unseeded runs pair in their order."""
    samples = cell.sample(metric), base.sample(metric)
    if any(sample.index.isna().any() for sample in samples):
        samples = samples[0].reset_index(drop=True), samples[1].reset_index(drop=True)
    return estimate(samples[0] - samples[1])


def _in_words(pairs: dict[Cell, Cell], axes: list[str]) -> str:
    cells = list(pairs)
    metric = (
        "roc_auc" if all(change(*pair, "roc_auc").count for pair in pairs.items()) else "accuracy"
    )
    found = {cell: change(cell, pairs[cell], metric) for cell in cells}
    keys = [key for key in axes if key in ("method", *varying(cells, axes))] or ["epsilon"]

    def told(cell: Cell) -> str:
        flags = f" ({', '.join(cell.flags)})" * bool(cell.flags)
        return f"{found[cell]} for {cell.title(keys)}{flags}"

    opening = f"Against the same setting without DP, {name_of(metric)} changes by"
    ranked = sorted((cell for cell in cells if found[cell].count), key=lambda c: found[c].mean)
    if not ranked:
        return "The runs with DP and those without it have no seed in common."
    if len(cells) > _MOST_SENTENCES:
        return f"{opening} between {told(ranked[0])} and {told(ranked[-1])}."
    single = _ONE_SEED * (found[ranked[0]].count == 1)
    return f"{opening} {'; '.join(told(cell) for cell in cells if cell in ranked)}.{single}"


def _table(pairs: dict[Cell, Cell], study: Study, metrics: tuple[str, ...]) -> Table:
    found = {
        m: [change(*pair, m) for pair in pairs.items()] for m in metrics if "privacy/" not in m
    }
    found = {metric: own for metric, own in found.items() if any(each.count for each in own)}
    caption = (
        "Each private setting minus the same without DP, paired by seed and by held-out row. The "
        "last column names any other setting in which the run without DP differs."
    )
    table = tabulate("cost_of_privacy", caption, list(pairs), study, found, "Δ ")
    counted = "splits" if "splits" in table.frame else "seeds"
    more = {
        counted: [change(*pair, "accuracy").count for pair in pairs.items()],
        "without DP, also": [label(dict(_differences(*pair))) for pair in pairs.items()],
    }
    assert table.shown is not None
    return replace(table, frame=table.frame.assign(**more), shown=table.shown.assign(**more))


def _guessing(study: Study) -> list[str]:
    lines = [
        f"On {cell['dataset']}, always guessing the commonest class has an accuracy of "
        f"{cell.rows.commonest_share:.3f} and an AUC of 0.5."
        for cell in study.cells
        if cell.rows
    ]
    return list(dict.fromkeys(lines))
