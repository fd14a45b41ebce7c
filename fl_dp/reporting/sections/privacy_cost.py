"""What each budget costs, against the same setting without DP."""

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.metrics import LOSS, ODDS
from fl_dp.reporting.content import Section, Table
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import TASK, matching, split, task_title, varying
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.words import name_of
from fl_dp.tracking.params import label

_LEADING = ("roc_auc", "accuracy", "c_index", "mse")
_METRICS = (*_LEADING, "f1", "r2", "brier", ODDS)
_MOST_SENTENCES = 6
_ONE_SEED = " With one seed, this leaves out the chance in training; add 'seed=range(5)'."
_ADVICE = (
    "Run the same sweep with baselines=true. That adds training without DP, centralised training "
    "and each client alone, and reruns nothing."
)


def cost_of_privacy(study: Study, options: Options) -> Section:
    private = [cell for cell in study.cells if cell.private]
    section = Section("What privacy costs")
    if not private:
        return section
    plain = [
        cell for cell in study.cells if cell["mechanism"] == "none" and cell["model"] != "trees"
    ]
    plain += [c for c in study.cells if not c.private and c["mechanism"] == "dpsgd"]
    keys = study.axes_without_names
    pairs = {cell: base for cell in private if (base := _baseline(cell, plain, keys))}
    if pairs:
        own = {cell: base for cell, base in pairs.items() if not cell.baseline}
        for alike in (tasks := split(own or pairs, TASK)):
            told = _in_words({cell: pairs[cell] for cell in alike}, study.axes)
            section.findings.append(f"{task_title(alike[0])}: {told}" if tasks[1:] else told)
        section.parts.append(_table(pairs, study, options.columns or _METRICS))
    if lacking := len(private) - len(pairs):
        advice = "Add inf to epsilon." if "method" in study.axes else _ADVICE
        (section.parts if pairs else section.findings).append(
            f"{lacking:,} of the {len(private):,} private settings have no run without DP to be "
            f"compared with. {advice}"
        )
    section.findings.extend(_guessing(study))
    return section


def _is_about_privacy(key: str) -> bool:
    prefixes = "mechanism", "privacy.", "audit", "job.code"
    return key in ("epsilon", "method") or key.startswith(prefixes)


def _differences(cell: Cell, base: Cell) -> dict[str, str]:
    """The settings other than privacy's in which the baseline differs, such as a default."""
    theirs = base.as_run.items()
    return {
        k: text for k, text in theirs if not _is_about_privacy(k) and cell.as_run.get(k) != text
    }


def _baseline(cell: Cell, plain: list[Cell], axes: list[str]) -> Cell | None:
    """The cell without DP that matches on the other axes and differs least elsewhere."""
    keys = [key for key in (*axes, "data.fingerprint") if not _is_about_privacy(key)]
    keys = [key for key in keys if not key.startswith("trust")]  # the same trust differs least
    alike = matching(plain, {key: cell[key] for key in keys})
    return min(alike, key=lambda base: len(_differences(cell, base)), default=None)


def _in_words(pairs: dict[Cell, Cell], axes: list[str]) -> str:
    cells = list(pairs)
    known = (m for m in _LEADING if all(c.change_from(base, m).count for c, base in pairs.items()))
    metric = next(known, cells[0].headline)
    found = {cell: cell.change_from(base, metric) for cell, base in pairs.items()}
    keys = [key for key in axes if key in ("method", *varying(cells, axes))] or ["epsilon"]

    def told(cell: Cell) -> str:
        flags = f" ({', '.join(cell.flags)})" if cell.flags else ""
        return f"{found[cell]} for {cell.title(keys)}{flags}"

    opening = f"Against the same setting without DP, {name_of(metric)} changes by"
    ranked = sorted((cell for cell in cells if found[cell].count), key=lambda c: found[c].mean)
    if not ranked:
        return "The runs with DP and those without it have no seed in common."
    if len(cells) > _MOST_SENTENCES:
        return f"{opening} between {told(ranked[0])} and {told(ranked[-1])}."
    single = _ONE_SEED if found[ranked[0]].count == 1 else ""
    return f"{opening} {'; '.join(told(cell) for cell in cells if cell in ranked)}.{single}"


def _table(pairs: dict[Cell, Cell], study: Study, metrics: tuple[str, ...]) -> Table:
    def changes(metric: str) -> list[Estimate]:
        return [cell.change_from(base, metric) for cell, base in pairs.items()]

    table = TableBuilder.for_cells(list(pairs), study)
    for metric in metrics:
        found = changes(metric)
        if "privacy/" not in metric and any(each.count for each in found):
            table.add_estimates(metric, f"Δ {name_of(metric)}", found)
    counted = "splits" if "splits" in table.stored else "seeds"
    table.add(counted, [cell.change_from(base, LOSS).count for cell, base in pairs.items()])
    table.add("without DP, also", [label(dict(_differences(*pair))) for pair in pairs.items()])
    caption = (
        "Each private setting minus the same without DP, paired by seed and by held-out row. The "
        "last column names any other setting in which the run without DP differs."
    )
    return table.build("cost_of_privacy", caption)


def _guessing(study: Study) -> list[str]:
    several = len(split(study.cells, TASK)) > 1
    lines = [
        f"On {task_title(cell) if several else cell['dataset']}, always guessing the commonest "
        f"class has an accuracy of {cell.rows.commonest_share:.3f} and an AUC of 0.5."
        for cell in study.cells
        if cell.rows and cell.rows.commonest_share
    ]
    return list(dict.fromkeys(lines))
