"""What each budget costs, against the same setting without DP or else at its largest ε."""

from collections.abc import Iterator

from fl_dp.evaluation.errors import MAE_DIFFERENCE
from fl_dp.evaluation.metrics import LOSS, ODDS
from fl_dp.reporting.content import Section, Table
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import (
    TASK,
    matching,
    split,
    task_title,
    varying,
    without_baselines,
)
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.columns import BASE_DIFFERS
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import listed, plural
from fl_dp.reporting.words import about, known_metrics, name_of
from fl_dp.tracking.params import label

_GAPS = {
    ODDS: "the largest gap between two groups in how often the model misses or wrongly flags a row",
    MAE_DIFFERENCE.name: "the largest gap between two groups in the mean absolute error",
}
_MOST_SENTENCES = 4
_ONE_SEED = "With one seed, these intervals leave out the chance in training. Add 'seed=range(5)'."

Pairs = dict[Cell, Cell]  # each private cell, with the one that it is compared with


def cost_of_privacy(study: Study, options: Options) -> Section:
    """Make the section that compares each private setting with its counterpart."""
    section = Section("What privacy costs")
    private = [cell for cell in study.cells if cell.private]
    without_dp = [
        cell for cell in study.cells if cell["mechanism"] == "none" and cell["model"] != "trees"
    ]
    without_dp += [
        cell for cell in study.cells if not cell.private and cell["mechanism"] == "dpsgd"
    ]
    axes = study.axes_without_names
    pairs = {cell: base for cell in private if (base := _counterpart(cell, without_dp, axes))}
    unmatched = [cell for cell in private if cell not in pairs]
    pairs |= _with_largest_epsilon(unmatched, axes)
    if pairs:
        section.findings.extend(_findings(pairs, study, options))
        section.parts.append(_table(pairs, study, options.columns or _usual_metrics(pairs)))
    else:
        section.findings.extend(map(_uncompared, private[:_MOST_SENTENCES]))
    if unmatched:
        section.findings.append(_advice(len(unmatched), bool(without_dp), study))
    if private:
        section.findings.extend(_guessing(study))
    return section


def _with_largest_epsilon(cells: list[Cell], axes: list[str]) -> Pairs:
    """Pair each cell with the same setting at its largest ε, unless that is the cell itself."""
    pairs: Pairs = {}
    for alike in split(cells, [key for key in axes if key != "epsilon"]):
        loosest = max(alike, key=lambda cell: cell.claimed_epsilon)
        pairs |= {cell: loosest for cell in alike if cell.claimed_epsilon < loosest.claimed_epsilon}
    return pairs


def _findings(pairs: Pairs, study: Study, options: Options) -> Iterator[str]:
    """Write for each task a paragraph on the cost in utility and, if measured, one on fairness."""
    cells = without_baselines(pairs) or list(pairs)
    several_tasks = len(split(study.cells, TASK)) > 1
    for on_task in split(cells, TASK):
        where = f" on {task_title(on_task[0])}" if several_tasks else ""
        task_pairs = {cell: pairs[cell] for cell in on_task}
        named = "method", "epsilon", *varying(on_task, study.axes)
        keys = [key for key in study.axes if key in named] or ["epsilon"]
        sentences = _cost_in_utility(task_pairs, keys, options)
        yield " ".join([f"What does privacy cost{where}?", *sentences])
        if fairness := " ".join(_cost_in_fairness(task_pairs, keys)):
            yield fairness


def _advice(unmatched: int, any_without_dp: bool, study: Study) -> str:
    """Say how to get the runs without DP that so many private settings lack."""
    if any_without_dp:
        who = f"{plural(unmatched, 'setting')} with DP {'have' if unmatched > 1 else 'has'}"
    else:
        who = "This study has"
    advice = "add inf to epsilon" if "method" in study.axes else "add baselines=true"
    return (
        f"{who} no run without DP to compare with. To see the whole cost, {advice} and run it "
        "again. Finished runs are kept."
    )


def _is_about_privacy(key: str) -> bool:
    """Tell whether a setting may differ between a private cell and its counterpart without DP."""
    prefixes = "mechanism", "privacy.", "audit", "job.code"
    return key in ("epsilon", "method") or key.startswith(prefixes)


def _differences(cell: Cell, base: Cell) -> dict[str, str]:
    """Find the settings, besides privacy's, in which the baseline differs, as by a default."""
    return {
        key: text
        for key, text in base.as_run.items()
        if not _is_about_privacy(key) and cell.as_run.get(key) != text
    }


def _counterpart(cell: Cell, without_dp: list[Cell], axes: list[str]) -> Cell | None:
    """Find the cell without DP that matches on the other axes and differs least elsewhere."""
    keys = [key for key in (*axes, "data.fingerprint") if not _is_about_privacy(key)]
    # The trust need not match, though a cell with the same one differs least and so is preferred.
    keys = [key for key in keys if not key.startswith("trust")]
    alike = matching(without_dp, {key: cell[key] for key in keys})
    return min(alike, key=lambda base: len(_differences(cell, base)), default=None)


def _uncompared(cell: Cell) -> str:
    """State the result of a private cell that has nothing to be compared with."""
    metric = cell.headline
    setting = cell.title(["method", "epsilon"]) or "these settings"
    return f"With {setting}, the {name_of(metric)} is {cell.estimate(metric)}."


def _worst_first(pairs: Pairs, metric: str) -> list[Cell]:
    """Sort the private cells by their loss in a metric, leaving out any where it is undefined."""
    changes = {cell: cell.change_from(base, metric) for cell, base in pairs.items()}
    compared = (cell for cell in pairs if changes[cell].count)
    return sorted(compared, key=lambda cell: -about(metric).badness(changes[cell].mean))


def _cost_in_utility(pairs: Pairs, keys: list[str], options: Options) -> Iterator[str]:
    """Write sentences on the cost in one metric, for each setting or for the two extremes."""
    first = next(iter(pairs))
    chosen = options.suiting(first).best
    is_utility = chosen in first.metrics and not chosen.startswith(("fairness/", "privacy/"))
    metric = chosen if is_utility else first.headline
    if not (ranked := _worst_first(pairs, metric)):
        yield "That cannot be told, since the runs to be compared have no seed in common."
        return
    shown = [cell for cell in pairs if cell in ranked]
    if len(ranked) > _MOST_SENTENCES:
        yield f"Here are the largest and the smallest cost among {len(ranked):,} settings."
        shown = [ranked[0], ranked[-1]]
    yield from (_compared(cell, pairs[cell], metric, keys) for cell in shown)
    if ranked[0].change_from(pairs[ranked[0]], metric).count == 1:
        yield _ONE_SEED


def _cost_in_fairness(pairs: Pairs, keys: list[str]) -> Iterator[str]:
    """Write sentences on the setting in which privacy most widens the gap between groups."""
    widest = [(gap, cell) for gap in _GAPS for cell in _worst_first(pairs, gap)[:1]]
    for gap, cell in widest:
        yield f"Does it make the model less fair? The {name_of(gap)} is {_GAPS[gap]}."
        if len(pairs) > 1:
            yield "This is the setting in which privacy widens it most, or narrows it least."
        yield _compared(cell, pairs[cell], gap, keys)
        paired = cell.seeded and pairs[cell].seeded and not cell.by_split
        if paired and len(changes := (cell.values(gap) - pairs[cell].values(gap)).dropna()) > 1:
            yield f"The gap grew in {(changes > 0).sum()} of the {len(changes)} seeds."


def _compared(cell: Cell, base: Cell, metric: str, keys: list[str]) -> str:
    """Write two sentences that compare a cell with its counterpart. `keys` name the cell."""
    setting = cell.title(keys) or "a fixed noise multiplier"
    if cell.flags:
        setting += f" ({listed(cell.flags)})"
    other = f"at ε = {base.claimed_epsilon:g}" if base.private else "without DP"
    change = cell.change_from(base, metric)
    if change.low > 0:
        relation = "higher than"
    elif change.high < 0:
        relation = "lower than"
    else:
        relation = "not clearly different from"
    return (
        f"With {setting}, the {name_of(metric)} is {cell.mean(metric):z.3f}. "
        f"That is {relation} the "
        f"{base.mean(metric):z.3f} {other}: the difference is {change.in_words()}."
    )


def _usual_metrics(pairs: Pairs) -> tuple[str, ...]:
    """Name the metrics that ask to be in the table, with the cells' headlines first."""
    names = [name for name, metric in known_metrics().items() if "cost" in metric.listed_in]
    headlines = {cell.headline for cell in pairs}
    return tuple(sorted(names, key=lambda name: name not in headlines))


def _table(pairs: Pairs, study: Study, metrics: tuple[str, ...]) -> Table:
    """Tabulate the change in each metric from each private cell's counterpart."""
    table = TableBuilder.for_cells(list(pairs), study)
    if any(base.private for base in pairs.values()):
        table.add("compared with", [base.title(["epsilon"]) for base in pairs.values()])
    for metric in metrics:
        changes = [cell.change_from(base, metric) for cell, base in pairs.items()]
        if "privacy/" not in metric and any(change.count for change in changes):
            table.add_estimates(metric, f"change in {name_of(metric)}", changes)
    counted = "splits" if "splits" in table.stored else "seeds"
    table.add(counted, [cell.change_from(base, LOSS).count for cell, base in pairs.items()])
    table.add(BASE_DIFFERS, [label(dict(_differences(*pair))) for pair in pairs.items()])
    other = (
        "the run that it is compared with"
        if "compared with" in table.stored
        else "the model without DP"
    )
    caption = (
        f"The change from {other}, with 95% intervals. The two are compared seed by seed, on "
        "the same held-out rows."
    )
    return table.build("cost_of_privacy", caption)


def _guessing(study: Study) -> list[str]:
    """Say for each task with classes what always guessing the commonest one would score."""
    several_tasks = len(split(study.cells, TASK)) > 1
    lines = []
    for cell in study.cells:
        if cell.rows and cell.rows.commonest_share:
            where = f" of {task_title(cell)}" if several_tasks else ""
            lines.append(
                f"For scale: always guessing the commonest class{where} gives an accuracy of "
                f"{cell.rows.commonest_share:.3f} and an AUC of 0.5."
            )
    return list(dict.fromkeys(lines))
