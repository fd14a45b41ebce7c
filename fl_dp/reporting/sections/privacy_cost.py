"""What each budget costs, against the same setting without DP or else at its largest ε."""

from collections.abc import Iterator

from fl_dp.evaluation.errors import MAE_DIFFERENCE
from fl_dp.evaluation.metrics import LOSS, ODDS
from fl_dp.reporting.content import Section, Table
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import TASK, matching, split, task_title, varying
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
    private = [cell for cell in study.cells if cell.private]
    section = Section("What privacy costs")
    plain = [c for c in study.cells if c["mechanism"] == "none" and c["model"] != "trees"]
    plain += [c for c in study.cells if not c.private and c["mechanism"] == "dpsgd"]
    keys = study.axes_without_names
    pairs = {cell: base for cell in private if (base := _without_dp(cell, plain, keys))}
    lacking = [cell for cell in private if cell not in pairs]
    for alike in split(lacking, [key for key in keys if key != "epsilon"]):
        loosest = max(alike, key=lambda cell: cell.claimed_epsilon)
        pairs |= {c: loosest for c in alike if c.claimed_epsilon < loosest.claimed_epsilon}
    competing = [cell for cell in pairs if not cell.baseline] or list(pairs)
    several = len(split(study.cells, TASK)) > 1
    for alike in split(competing, TASK):
        where = f" on {task_title(alike[0])}" if several else ""
        of_task = {cell: pairs[cell] for cell in alike}
        keys = [key for key in study.axes if key in ("method", "epsilon", *varying(alike, [key]))]
        sentences = _of_utility(of_task, keys or ["epsilon"], options)
        section.findings.append(" ".join([f"What does privacy cost{where}?", *sentences]))
        if fairness := " ".join(_of_fairness(of_task, keys or ["epsilon"])):
            section.findings.append(fairness)
    if pairs:
        section.parts.append(_table(pairs, study, options.columns or _usual_metrics(pairs)))
    else:
        section.findings.extend(map(_alone, private[:_MOST_SENTENCES]))
    if lacking:
        advice = "add inf to epsilon" if "method" in study.axes else "add baselines=true"
        who = f"{plural(len(lacking), 'setting')} with DP" if plain else "This study"
        section.findings.append(
            f"{who} {'have' if plain and lacking[1:] else 'has'} no run without DP to compare "
            f"with. To see the whole cost, {advice} and run it again. Finished runs are kept."
        )
    section.findings.extend(_guessing(study) if private else ())
    return section


def _is_about_privacy(key: str) -> bool:
    prefixes = "mechanism", "privacy.", "audit", "job.code"
    return key in ("epsilon", "method") or key.startswith(prefixes)


def _differences(cell: Cell, base: Cell) -> dict[str, str]:
    """Find the settings, besides privacy's, in which the baseline differs, as by a default."""
    theirs = base.as_run.items()
    return {
        k: text for k, text in theirs if not _is_about_privacy(k) and cell.as_run.get(k) != text
    }


def _without_dp(cell: Cell, plain: list[Cell], axes: list[str]) -> Cell | None:
    """Find the cell without DP that matches on the other axes and differs least elsewhere."""
    keys = [key for key in (*axes, "data.fingerprint") if not _is_about_privacy(key)]
    keys = [key for key in keys if not key.startswith("trust")]  # the same trust differs least
    alike = matching(plain, {key: cell[key] for key in keys})
    return min(alike, key=lambda base: len(_differences(cell, base)), default=None)


def _alone(cell: Cell) -> str:
    metric, setting = cell.headline, cell.title(["method", "epsilon"]) or "these settings"
    return f"With {setting}, the {name_of(metric)} is {cell.estimate(metric)}."


def _worst_first(pairs: Pairs, metric: str) -> list[Cell]:
    changes = {cell: cell.change_from(base, metric) for cell, base in pairs.items()}
    compared = (cell for cell in pairs if changes[cell].count)
    return sorted(compared, key=lambda cell: -about(metric).badness(changes[cell].mean))


def _of_utility(pairs: Pairs, keys: list[str], options: Options) -> Iterator[str]:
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


def _of_fairness(pairs: Pairs, keys: list[str]) -> Iterator[str]:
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
    change, flags = cell.change_from(base, metric), listed(cell.flags)
    other = f"at ε = {base.claimed_epsilon:g}" if base.private else "without DP"
    relation = "higher" if change.low > 0 else "lower" if change.high < 0 else ""
    return (
        f"With {cell.title(keys) or 'a fixed noise multiplier'}{flags and f' ({flags})'}, the "
        f"{name_of(metric)} is {cell.mean(metric):z.3f}. That is "
        f"{f'{relation} than' if relation else 'not clearly different from'} the "
        f"{base.mean(metric):z.3f} {other}: the difference is {change.in_words()}."
    )


def _usual_metrics(pairs: Pairs) -> tuple[str, ...]:
    """Name the metrics that ask to be in the table, with the cells' headlines first."""
    names = [name for name, metric in known_metrics().items() if "cost" in metric.listed_in]
    headlines = {cell.headline for cell in pairs}
    return tuple(sorted(names, key=lambda name: name not in headlines))


def _table(pairs: Pairs, study: Study, metrics: tuple[str, ...]) -> Table:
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
    several, lines = len(split(study.cells, TASK)) > 1, []
    for cell in study.cells:
        if cell.rows and cell.rows.commonest_share:
            where = f" of {task_title(cell)}" if several else ""
            lines.append(
                f"For scale: always guessing the commonest class{where} gives an accuracy of "
                f"{cell.rows.commonest_share:.3f} and an AUC of 0.5."
            )
    return list(dict.fromkeys(lines))
