"""What fl_dp keeps on an experiment itself: its sweeps' warnings, its charts and its report."""

import colorsys
import hashlib
import json
import math
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fl_dp.tasks.built_in import built_in_tasks
from fl_dp.tracking.clerk import by_clerk
from fl_dp.tracking.store import Store

REPORTS = "fl_dp reports"  # an experiment of its own, so that a study's runs are all jobs

_WARNING = "mlflow.fl_dp.warning."  # the UI hides tags that start with "mlflow."
_LONGEST_WARNING = 2000
_VIEW = "fl_dp"  # the id of the saved view of charts
_VIEW_TAG = f"mlflow.sharedViewState.{_VIEW}"
_DESCRIPTION = "mlflow.note.content"
_EPSILON = "privacy/epsilon"
_OTHER_CHARTS = "f1", "fairness/equalized_odds_difference", _EPSILON  # after the tasks' headlines


@by_clerk
def _set_tags(store: Store, wanted: dict[str, str]) -> None:
    present = store.experiment_tags()
    for key, text in wanted.items():
        if present.get(key) != text:
            store.client.set_experiment_tag(store.experiment_id, key, text)


def keep_warnings(store: Store, texts: Iterable[str]) -> None:
    """Keep a sweep's warnings on its experiment, each once, for reports to repeat."""
    by_digest = {hashlib.sha256(text.encode()).hexdigest()[:12]: text for text in texts}
    _set_tags(store, {_WARNING + key: text[:_LONGEST_WARNING] for key, text in by_digest.items()})


def kept_warnings(store: Store) -> list[str]:
    """Return the warnings that the experiment's sweeps gave, sorted."""
    tags = store.experiment_tags()
    return sorted(text for key, text in tags.items() if key.startswith(_WARNING))


def colour_tag(epsilon: float) -> dict[str, str]:
    """Return the tag by which MLflow's UI colours a run: a hue for each ε, or black without DP."""
    shades = 0.0, 0.0, 0.0
    if epsilon < math.inf:
        hue = (0.58 + 0.29 * math.log10(epsilon)) % 1
        shades = colorsys.hls_to_rgb(hue, 0.42, 0.8)
    return {"mlflow.runColor": "#" + "".join(f"{round(255 * shade):02x}" for shade in shades)}


def charts_link(store: Store) -> str:
    """Save a view of every run's main curves, and give its place in the UI, from the # on."""
    line = {"type": "LINE", "metricSectionId": _VIEW, "isGenerated": False, "deleted": False}
    line |= {"xAxisKey": "step", "yAxisKey": "metric", "scaleType": "linear", "lineSmoothness": 0}
    section = {"uuid": _VIEW, "name": "By round", "display": True, "isReordered": True}
    runs = store.runs_so_far()
    spent = [run.metrics.get(_EPSILON, 0) for run in runs]
    most = max(filter(math.isfinite, spent), default=0) or 1  # infinity would flatten the rest
    ranges = {_EPSILON: {"yMin": 0, "yMax": 1.05 * most}}
    logged = {key for run in runs for key in run.metrics}
    headlines = list(dict.fromkeys(task.headline for task in built_in_tasks().values()))
    wanted = [*headlines, *_OTHER_CHARTS]
    charts = [key for key in wanted if key in logged] or wanted
    view = {
        "runsHiddenMode": "SHOW_ALL",
        # The param says "inf" for a run without DP, where the metric would show as 1.8e308.
        "selectedColumns": [
            "params.`epsilon`",
            *(f"metrics.`{k}`" for k in headlines if k in logged),
        ],
        "isAccordionReordered": True,
        "compareRunSections": [section | {"columns": 2, "cardHeight": 240}],
        "compareRunCharts": [
            line | {"uuid": key, "metricKey": key, "range": ranges.get(key, {})} for key in charts
        ],
    }
    created = store.client.get_experiment(store.experiment_id).creation_time or 0
    named = {"name": "fl_dp: by round", "createdAt": created, "state": json.dumps(view)}
    # A UI with a Views menu reads the named view, and one without it reads the bare keys.
    _set_tags(store, {_VIEW_TAG: json.dumps(view | named)})
    query = f"workflowType=machine_learning&compareRunsMode=CHART&viewStateShareKey={_VIEW}"
    return f"#/experiments/{store.experiment_id}/runs?{query}"


def saved_views(store: Store, experiments: Iterable[str]) -> dict[str, str]:
    """Return the view that `charts_link` saved for each of these experiments, by its id."""
    views = {}
    for name in experiments:
        named = replace(store, experiment=name)
        if view := json.loads(named.experiment_tags().get(_VIEW_TAG, "{}")).get("state"):
            views[named.experiment_id] = view
    return views


@by_clerk
def attach_report(store: Store, page: Path, files: Iterable[Path]) -> None:
    """Store the report in place of the last, and link to it from the experiment's description."""
    shelf = replace(store, experiment=REPORTS).create()
    client = store.client
    if earlier := shelf.runs(f"tags.experiment_id = '{store.experiment_id}'"):
        run = earlier[0].id
        shelf.clear(run)  # so that no old figure passes for a part of this one
    else:
        tags = {"experiment_id": store.experiment_id}
        run = client.create_run(shelf.experiment_id, None, tags, store.experiment).info.run_id
    with TemporaryDirectory() as folder:
        for file in (page, *files):
            shutil.copy(file, folder)
        shelf.keep(run, Path(folder))
    client.set_terminated(run)
    link = (
        f"[Open the report](#/experiments/{shelf.experiment_id}/runs/{run}/artifacts/{page.name})"
    )
    paragraphs = store.experiment_tags().get(_DESCRIPTION, "").split("\n\n")
    users_text = [text for text in paragraphs if text and not text.startswith("[Open the report](")]
    _set_tags(store, {_DESCRIPTION: "\n\n".join([link, *users_text])})
