"""`export`: from a stored run to a folder that can be handed over.

A `proved` run's own model is written. A simulation's settings are trained once more, with secret
noise and nothing outside the ledger, and that model is written.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.guarantee import Fault, faults
from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.parsing.study_file import read_study
from fl_dp.config.sweeps.design import merged
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.data.encoding.features import Encoding
from fl_dp.errors import FlDpError, StoppedError, require
from fl_dp.evaluation.metrics import metric_of
from fl_dp.exporting.early_start import ProgramWriter, started_early
from fl_dp.exporting.folder import model_files, require_free, write_folder
from fl_dp.exporting.inputs import require_exportable
from fl_dp.exporting.statement import statement
from fl_dp.runner.consent import Consent
from fl_dp.runner.dispatch import Cores
from fl_dp.runner.execute import execute
from fl_dp.runner.loading import Loader
from fl_dp.tasks.built_in import built_in_tasks
from fl_dp.terminal import clock, say
from fl_dp.tracking.attempts import stopped_attempts
from fl_dp.tracking.formats import upgraded_run
from fl_dp.tracking.models import WITHOUT_DP, Stored, read_effects, read_model, read_privacy
from fl_dp.tracking.runs import FINGERPRINT_TAG, GUARANTEE_TAG, VERDICT_TAG, StoredRun
from fl_dp.tracking.store import Store

EXPERIMENT = "fl_dp releases"
_FAILED_AUDIT = "It failed its audit."
_UNPROTECTED = Fault(
    "This client's own model was trained on without noise, so no ε covers it.",
    "Set algorithm.noise=true.",
)
# The settings that only a simulation may have, besides those of its audit.
_OF_A_SIMULATION = "dataset.split", "dataset.folds", "decision.private", "audit", "device"


class Wanted(NamedTuple):
    """What an export is asked for, besides the run or the settings."""

    out: Path
    client: object  # whose own model is written; None for the shared one
    config_dir: str | Path | None
    accepts_losses: bool  # of columns and categories that a study's model has


def export_run(store: Store, run_id: str, changes: Axes, wanted: Wanted, force: bool) -> None:
    """Write a run's model if it is `proved`, and otherwise train its settings anew and write that.

    `changes` are settings for the new training, and any of them asks for one. With `force`, the
    run's own model is written whatever its guarantee.
    """
    require_free(wanted.out)
    model = read_model(store, run_id, wanted.client)
    require_exportable(model[0])
    run = upgraded_run(store.run(run_id))
    advice = "it writes the run's own model, and so takes no settings."
    require(not (force and changes), "force", "true", advice)
    fingerprints = {run.tags[FINGERPRINT_TAG]}
    if not force and _failed_audit(run):
        raise _refusal(run, [f"{_FAILED_AUDIT} Find the fault before you train again."])
    with started_early() as write_program:
        if not force and (changes or run.tags[GUARANTEE_TAG] != "proved"):
            simulation = run
            settings = _release_settings(store, simulation, _with_instance(model, changes))
            run = _train(store, settings, simulation, wanted, _exact_encoding(simulation, model))
            _say_both_scores(simulation, run)
            model = read_model(store, run.id, wanted.client)
            fingerprints.add(run.tags[FINGERPRINT_TAG])
        if not force and _is_unprotected(model, wanted):
            raise _refusal(run, [" ".join(_UNPROTECTED)])
        _write(store, run, model, fingerprints, wanted, write_program)


def export_settings(store: Store, settings: Axes, wanted: Wanted) -> None:
    """Train these settings with secret noise, and write the model."""
    require_free(wanted.out)
    with started_early() as write_program:
        run = _train(store, _secret_settings(store) | settings, None, wanted)
        model = read_model(store, run.id, wanted.client)
        _write(store, run, model, {run.tags[FINGERPRINT_TAG]}, wanted, write_program)


def _secret_settings(store: Store) -> Axes:
    return {"seed": [None], "tracking.uri": [store.uri], "tracking.experiment": [EXPERIMENT]}


def _is_unprotected(model: Stored, wanted: Wanted) -> bool:
    description, _ = model
    return wanted.client is not None and not description["clients"]["private"]


def _say_both_scores(simulation: StoredRun, release: StoredRun) -> None:
    """Print both runs' headline score, since a private schema can cost a small table much of it."""
    headlines = {task.headline for task in built_in_tasks().values()}
    for name in headlines & simulation.metrics.keys() & release.metrics.keys():
        say(
            f"The release's {metric_of(name).label} is {release.metrics[name]:.3f}. That of the "
            f"run was {simulation.metrics[name]:.3f}, on other held-out rows."
        )


def _failed_audit(run: StoredRun) -> bool:
    return run.tags.get(VERDICT_TAG) == "failed"


def _refusal(run: StoredRun | None, reasons: Iterable[str]) -> FlDpError:
    listed = "".join(f"\n  {reason}" for reason in reasons)
    if not run:
        return FlDpError(f"A model with these settings would not be fit to be released:{listed}")
    return FlDpError(
        f"The run {run.id} is not fit to be released:{listed}\nAdd such settings to this command. "
        "--force exports the run's own model all the same, and the statement then says so."
    )


def _with_instance(model: Stored, changes: Axes) -> Axes:
    """Add the run's pickled module to the settings, if it came as a nameless instance."""
    described = model[0]["model"]
    if "pickled" not in described or "model" in changes:
        return changes
    from fl_dp.config.stored_model import custom_of

    return {"model._target_": [custom_of(described).factory]} | changes


def _release_settings(store: Store, run: StoredRun, changes: Axes) -> Axes:
    """Return the run's settings with `changes`, secret noise, and none that suit only a study."""
    with store.artifact(run.id, "config.yaml") as file:
        settings = {
            key: values
            for key, values in read_study(file).items()
            if key not in _OF_A_SIMULATION and not key.startswith("audit.")
        }
    for key, of_a_study in (("dataset.schema", "held_out"), ("dataset.schema_rows", "all")):
        if settings.get(key) == [of_a_study]:
            del settings[key]
    if run.tags[GUARANTEE_TAG] == "none":  # which stored no settings for privacy
        settings.pop("privacy.unit", None)
    paths = changes.get("dataset.path", settings.get("dataset.path"))
    if "dataset.frame" in changes:
        settings["dataset.path"] = [None]
        changes = {key: values for key, values in changes.items() if key != "dataset"}
    elif settings["dataset"] in (["table"], ["arrays"]) and paths == [None]:
        raise FlDpError(
            f"The run {run.id} got its rows from Python; give them to fl_dp.export as data=."
        )
    return merged(settings | _secret_settings(store), changes)


def _exact_encoding(run: StoredRun, model: Stored) -> Encoding | None:
    """Return the encoding of a run's model, unless it was itself estimated with noise."""
    if run.params["dataset.schema"] != "held_out":
        return None
    return Encoding.from_json(model[0]["encoding"])


def _train(
    store: Store,
    settings: Axes,
    simulation: StoredRun | None,
    wanted: Wanted,
    study: Encoding | None = None,
) -> StoredRun:
    """Return a `proved` run with these settings. One that has finished is not trained again.

    It may lose something of the `study`'s encoding only with the user's consent.
    """
    setups = plan_sweep(Composer.standalone(wanted.config_dir), settings)
    if len(setups) > 1:
        raise FlDpError(f"These settings make {len(setups):,} jobs, and an export is one model.")
    (setup,) = setups
    if not simulation and "epsilon" not in setup.axes:
        raise FlDpError("A release spends a budget, so state one, as in epsilon=1.")
    require(not setup.basics.dry_run, "dry_run", "true", "an export needs a model.")
    obstacles = faults(setup)
    if wanted.client is not None:
        personal = setup.assembly.parts.finetuning or not setup.job.algorithm.aggregates
        require(personal, "client", wanted.client, "these settings train one model for all.")
        if not setup.assembly.covers_own_models:
            obstacles.append(_UNPROTECTED)
    if obstacles:
        raise _refusal(simulation, (f"{fault} {remedy}" for fault, remedy in obstacles))
    if simulation:
        say("Training the run's settings with secret noise, unless an earlier export did.")
    consent = Consent(store, wanted.out, wanted.accepts_losses, study)
    try:
        sweep, status = execute(setups, Cores(), loader=Loader(consent.guarded))
    except FlDpError as error:
        error.args = (f"{error}{consent.settle(stopped=True)}",)
        raise
    consent.settle(stopped=False)
    outcome = sweep.outcomes[sweep.specs[0]]
    if status:
        reason = outcome.stopped or outcome.reason or "it failed its audit"
        raise StoppedError(f"Nothing was exported, since the training failed: {reason}.")
    run = upgraded_run(store.run(outcome.run_id))
    if run.tags[GUARANTEE_TAG] != "proved":  # an earlier run with a known leak stood for the job
        raise _refusal(run, [*read_privacy(store, run.id)["faults"], "Set rerun=true."])
    return run


def _write(
    store: Store,
    run: StoredRun,
    model: Stored,
    fingerprints: set[str],
    wanted: Wanted,
    write_program: ProgramWriter,
) -> None:
    """Write the folder. Its statement counts the other runs on the tables with `fingerprints`."""
    privacy = read_privacy(store, run.id)
    if _is_unprotected(model, wanted):
        privacy |= WITHOUT_DP | {"ledger": [], "faults": [*privacy["faults"], _UNPROTECTED.fault]}
    elif wanted.client is None and "clients" in model[0]:
        say("The run's scores are those of the clients' own models; --client NAME exports one.")
    all_faults = list(privacy["faults"])
    if _failed_audit(run):
        all_faults.append(_FAILED_AUDIT)
    attempts = sum(stopped_attempts(store, table) for table in fingerprints)
    readers = {reader.id for table in fingerprints for reader in store.readers_of(table)}
    effects = read_effects(store, run)
    text = statement(
        run, privacy, all_faults, len(readers - {run.id}) + attempts, effects is not None
    )
    with clock("Writing the model"):
        files = model_files(*model, effects, write_program)
    write_folder(wanted.out, files | {"privacy.md": text.encode()})
