"""What the commands `coordinate` and `site` do."""

import re
from contextlib import closing
from pathlib import Path

from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.parsing.python import axes_from, tracking_from
from fl_dp.config.parsing.study_file import read_study
from fl_dp.config.sweeps.design import merged
from fl_dp.data.encoding.features import Encoding
from fl_dp.evaluation.histograms import NOISE_PREFIX
from fl_dp.evaluation.metrics import metric_of, shown_among
from fl_dp.network.endpoint import CoordinatorFile
from fl_dp.network.files import SiteFile
from fl_dp.network.spending import Spending
from fl_dp.network.wire import Message
from fl_dp.terminal import say
from fl_dp.tracking.models import read_model
from fl_dp.tracking.store import Store


def coordinate(source: str, settings: list[str], network: Path) -> None:
    """Run a study on the sites that the `network` file names, and print its results.

    `source` is a study's YAML file, or the id of a run whose settings to take.
    """
    from fl_dp.network.coordinator import Coordinator
    from fl_dp.network.transport import GrpcLink

    file = CoordinatorFile.read(network)
    is_run = re.fullmatch("[0-9a-f]{32}", source)
    axes = axes_of_run(source, settings) if is_run else read_study(source)
    coordinator = Coordinator(merged(axes, axes_from(settings, {}, sweeps=False)), file.sites)
    if not (run := coordinator.finished()):
        with closing(GrpcLink(file)) as link:
            say(f"Study {coordinator.terms.study[:8]} is listening on {file.address}.")
            study = coordinator.agree(link)
            sizes = zip(study.terms.sites, study.terms.sizes, strict=True)
            say(f"All sites accept. They train on: {', '.join(f'{s} {n:,}' for s, n in sizes)}.")
            say(
                f"The model reads only {', '.join(study.data.encoding.columns)}. To add a column, "
                "declare it or list it in dataset.features."
            )
            run = coordinator.train(study, link)
            link.tell(Message({"finished": True}).packed())
    say(f"The run {run.id} has finished. Training spent ε = {run.metrics['privacy/epsilon']:.3g}.")
    for name in shown_among(run.metrics):
        value, error = run.metrics[name], run.metrics[NOISE_PREFIX + name]
        say(f"  {metric_of(name).label}: about {value:.3f} (standard error from noise {error:.3f})")
    say(f"To hand its model over: python -m fl_dp export {run.id} --out model")


def axes_of_run(run: str, settings: list[str]) -> Axes:
    """A simulated run's settings, with the columns that its model reads as the features."""
    where = [setting for setting in settings if setting.startswith("tracking.")]
    store = Store.at(*tracking_from(where, {}))
    with store.artifact(run, "config.yaml") as file:
        axes = read_study(file)
    columns = Encoding.from_json(read_model(store, run)[0]["encoding"]).columns
    return axes | {"dataset.features": [list(columns)], "tracking.experiment": ["real sites"]}


def run_site(path: Path) -> None:
    """Answer the coordinator until it says that its study has finished."""
    from fl_dp.network.site import Site
    from fl_dp.network.transport import serve

    site = Site(SiteFile.read(path))
    with closing(site.spending):
        serve(site.file, site.answer, lambda: site.finished)
        exact = site.joined.exact_metrics() if site.joined else {}
        if shown := [f"{metric_of(k).label} {exact[k]:.3f}" for k in shown_among(exact)]:
            say(f"On {site.file.name}'s own held-out rows, for its eyes alone: {', '.join(shown)}.")
        _say_total(site.file, site.spending)


def show_spent(path: Path) -> None:
    """Print each charge in a site's ledger, and their total."""
    file = SiteFile.read(path)
    with closing(Spending(file.ledger, file.limits.epsilon, file.limits.delta)) as spending:
        if len(table := spending.charges()):
            table = table.assign(study=table["study"].str[:8])
            shown = table[["time", "study", "part", "rows", "epsilon", "delta"]]
            say(shown.to_string(index=False, float_format="{:.3g}".format))
        _say_total(file, spending)


def _say_total(file: SiteFile, spending: Spending) -> None:
    epsilon, delta = spending.total()
    say(
        f"{file.name} has spent ε = {epsilon:.3g} of {file.limits.epsilon:g}, and δ = {delta:.3g} "
        f"of {file.limits.delta:g}."
    )
