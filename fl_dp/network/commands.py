"""What the command `coordinate` does."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.parsing.python import axes_from, tracking_from
from fl_dp.config.parsing.study_file import read_study
from fl_dp.config.sweeps.design import merged
from fl_dp.data.encoding.features import Encoding
from fl_dp.errors import require
from fl_dp.evaluation.histograms import ERROR_PREFIX, NOISE_PREFIX, Z_95
from fl_dp.evaluation.metrics import metric_of, shown_among
from fl_dp.evaluation.risks import MEAN_ERROR, SLOPE
from fl_dp.evaluation.validation import curve_in
from fl_dp.network.endpoint import CoordinatorFile
from fl_dp.network.settings import DESCRIBE, SITES, in_order, study_for_sites
from fl_dp.network.trial import write_yaml
from fl_dp.terminal import say
from fl_dp.tracking.models import read_model
from fl_dp.tracking.runs import ENDED_EARLY_TAG
from fl_dp.tracking.store import Store


def study_axes(source: str, settings: list[str]) -> Axes:
    """A study's settings, from a YAML file or from the run with this id, with any changes."""
    is_run = re.fullmatch("[0-9a-f]{32}", source)
    axes = axes_of_run(source, settings) if is_run else read_study(source)
    return merged(axes, axes_from(settings, {}, sweeps=False))


def write_study(axes: Axes, sites: list[str], path: Path) -> None:
    """Write the sites and their settings, as a file for them to check and approve."""
    require(not path.exists(), "--write", path, "there is such a file already.")
    write_yaml(path, {SITES: in_order(sites)} | study_for_sites(axes)[1])
    say(f"Send {path} to each site, for `site FILE --approve {path.name}`.")


def coordinate(axes: Axes, network: Path, finish: bool = False) -> None:
    """Run a study on the sites that the `network` file names, and print its results.

    With `finish`, it asks no site, and stores the model of the rounds that it has.
    """
    from fl_dp.network.coordinator import Coordinator
    from fl_dp.network.transport import GrpcLink

    advice = "this study trains nothing; run it with `describe STUDY --network FILE --out DIR`."
    require(DESCRIBE not in axes, DESCRIBE, axes.get(DESCRIBE, [""])[0], advice)
    file = CoordinatorFile.read(network)
    coordinator = Coordinator(axes, file.sites)
    run = coordinator.finished()
    if not run and finish:
        run = coordinator.finish_early()
    if not run:
        with closing(GrpcLink(file)) as link:
            say(f"Study {coordinator.terms.study[:8]} is listening on {file.listen_address}.")
            study = coordinator.agree(link)
            sizes = zip(study.terms.sites, study.terms.sizes, strict=True)
            say(f"All sites accept. They train on: {', '.join(f'{s} {n:,}' for s, n in sizes)}.")
            say(
                f"The model reads only {', '.join(study.data.encoding.columns)}. To add a column, "
                "declare it or list it in dataset.features."
            )
            run = coordinator.train(study, link)
    say(f"The run {run.id} has finished. Training spent ε = {run.metrics['privacy/epsilon']:.3g}.")
    if rounds_done := run.tags.get(ENDED_EARLY_TAG):
        say(
            f"It has {rounds_done} rounds. Its risks are not recalibrated, and it has no scores, "
            "since both need every site. The sites stay charged for the whole study."
        )
    for line in scores_in_words(run.metrics):
        say(f"  {line}")
    say(f"To hand its model over: python -m fl_dp export {run.id} --out model")


def scores_in_words(metrics: Mapping[str, float]) -> Iterator[str]:
    """Give a line for each main metric of a run on real sites, and for its calibration curve."""
    of_calibration = [m.name for m in (SLOPE, MEAN_ERROR) if ERROR_PREFIX + m.name in metrics]
    for name in [*shown_among(metrics), *of_calibration]:
        metric, value = metric_of(name), metrics[name]
        if math.isnan(value):
            yield f"{metric.label}: the noisy counts cannot tell it"
        elif ERROR_PREFIX + name in metrics:
            half = Z_95 * metrics[ERROR_PREFIX + name]
            low, high = max(value - half, metric.limits[0]), min(value + half, metric.limits[1])
            yield f"{metric.label}: {value:z.3f} (95% interval {low:z.3f} to {high:z.3f})"
        else:
            error = metrics[NOISE_PREFIX + name]
            yield f"{metric.label}: about {value:.3f} (standard error from noise {error:.3f})"
    if curve := curve_in(metrics):
        yield "calibration curve: predicted risk, observed risk (95% interval)"
        for predicted, observed, low, high in curve:
            yield f"  {predicted:.3f}  {observed:.3f} ({low:.3f} to {high:.3f})"
        yield "Each 95% interval covers the noise and the chance in the held-out rows."


def axes_of_run(run: str, settings: list[str]) -> Axes:
    """A simulated run's settings, with the columns that its model reads as the features."""
    where = [setting for setting in settings if setting.startswith("tracking.")]
    store = Store.at(*tracking_from(where, {}))
    with store.artifact(run, "config.yaml") as file:
        axes = read_study(file)
    columns = Encoding.from_json(read_model(store, run)[0]["encoding"]).columns
    return axes | {"dataset.features": [list(columns)], "tracking.experiment": ["real sites"]}
