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
from fl_dp.errors import FlDpError, StoppedError, require
from fl_dp.evaluation.metrics import metric_of
from fl_dp.exporting.folder import model_files, require_free, write_folder
from fl_dp.exporting.statement import statement
from fl_dp.runner.dispatch import Cores
from fl_dp.runner.execute import execute
from fl_dp.terminal import say
from fl_dp.tracking.formats import upgraded_run
from fl_dp.tracking.models import WITHOUT_DP, Stored, read_model, read_privacy
from fl_dp.tracking.runs import FINGERPRINT_TAG, VERDICT_TAG, StoredRun
from fl_dp.tracking.store import Store

EXPERIMENT = "fl_dp releases"
_FAILED_AUDIT = "It failed its audit."
_UNPROTECTED = Fault(
    "This client's own model was trained on without noise, so no ε covers it.",
    "Set algorithm.noise=true.",
)


class Wanted(NamedTuple):
    out: Path
    client: object  # whose own model is written; None for the shared one
    config_dir: str | Path | None


def export_run(store: Store, run_id: str, changes: Axes, wanted: Wanted, force: bool) -> None:
    """`changes` are settings for the new training. With `force`, the run's own model is written."""
    require_free(wanted.out)
    model, run = read_model(store, run_id, wanted.client), upgraded_run(store.run(run_id))
    advice = "it writes the run's own model, and so takes no settings."
    require(not (force and changes), "force", "true", advice)
    tables = {run.tags[FINGERPRINT_TAG]}
    if not force and _failed_audit(run):
        raise _refusal(run, [f"{_FAILED_AUDIT} Find the fault before you train again."])
    if not force and (changes or run.tags["privacy.guarantee"] != "proved"):
        settings = _for_release(store, run, _with_instance(model, changes))
        simulation, run = run, upgraded_run(store.run(_train(settings, run, wanted)))
        _compare(simulation, run)
        model, tables = (
            read_model(store, run.id, wanted.client),
            tables | {run.tags[FINGERPRINT_TAG]},
        )
    if not force and _is_unprotected(model, wanted):
        raise _refusal(run, [" ".join(_UNPROTECTED)])
    _write(store, run, model, tables, wanted)


def export_settings(store: Store, settings: Axes, wanted: Wanted) -> None:
    """Train these settings with secret noise, and write the model."""
    require_free(wanted.out)
    where = {"tracking.uri": [store.uri], "tracking.experiment": [EXPERIMENT]}
    run = upgraded_run(store.run(_train({"seed": [None], **where, **settings}, None, wanted)))
    _write(
        store, run, read_model(store, run.id, wanted.client), {run.tags[FINGERPRINT_TAG]}, wanted
    )


def _is_unprotected(model: Stored, wanted: Wanted) -> bool:
    return wanted.client is not None and not model[0]["clients"]["private"]


def _compare(simulation: StoredRun, release: StoredRun) -> None:
    """On a small table, a private schema can cost much of what the study found."""
    for name in {"roc_auc", "c_index", "mse"} & simulation.metrics.keys() & release.metrics.keys():
        own, before = release.metrics[name], simulation.metrics[name]
        say(
            f"The release's {metric_of(name).label} is {own:.3f}. That of the run was "
            f"{before:.3f}, on other held-out rows."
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
    """A module that was given as an instance has no name to import, and was stored as it came."""
    if "pickled" not in (described := model[0]["model"]) or "model" in changes:
        return changes
    from fl_dp.config.stored_model import custom_of

    return {"model._target_": [custom_of(described).factory]} | changes


def _for_release(store: Store, run: StoredRun, changes: Axes) -> Axes:
    """The run's settings, without those that only a simulation may have."""
    with store.artifact(run.id, "config.yaml") as file:
        stored = read_study(file)
    dropped = ("dataset.split", "dataset.folds", "decision.private", "audit", "device")
    kept = {k: v for k, v in stored.items() if k not in dropped and not k.startswith("audit.")}
    if kept.get("dataset.schema") == ["held_out"]:
        del kept["dataset.schema"]
    if run.tags["privacy.guarantee"] == "none":  # which stored no settings for privacy
        kept.pop("privacy.unit", None)
    if "dataset.frame" in changes:
        kept["dataset.path"] = [None]
        changes = {key: values for key, values in changes.items() if key != "dataset"}
    elif kept["dataset"] in (["table"], ["arrays"]) and changes.get(
        "dataset.path", kept["dataset.path"]
    ) == [None]:
        raise FlDpError(
            f"The run {run.id} got its rows from Python; give them to fl_dp.export as data=."
        )
    where = {"tracking.uri": [store.uri], "tracking.experiment": [EXPERIMENT]}
    return merged(kept | {"seed": [None]} | where, changes)


def _train(settings: Axes, simulation: StoredRun | None, wanted: Wanted) -> str:
    """The id of a `proved` run. One that is already finished is not trained again."""
    setups = plan_sweep(Composer.standalone(wanted.config_dir), settings)
    if len(setups) > 1:
        raise FlDpError(f"These settings make {len(setups):,} jobs, and an export is one model.")
    require(not setups[0].basics.dry_run, "dry_run", "true", "an export needs a model.")
    found, assembly = faults(setups[0]), setups[0].assembly
    if wanted.client is not None:
        personal = assembly.parts.finetuning or not setups[0].job.algorithm.aggregates
        require(personal, "client", wanted.client, "these settings train one model for all.")
        found += [] if assembly.covers_own_models else [_UNPROTECTED]
    if found:
        raise _refusal(simulation, (f"{each.fault} {each.remedy}" for each in found))
    if simulation:
        say("Training the run's settings with secret noise, unless an earlier export did.")
    sweep, status = execute(setups, Cores())
    outcome = sweep.outcomes[sweep.specs[0]]
    if status:
        reason = outcome.stopped or outcome.reason or "it failed its audit"
        raise StoppedError(f"Nothing was exported, since the training failed: {reason}.")
    return outcome.run_id


def _write(store: Store, run: StoredRun, model: Stored, tables: set[str], wanted: Wanted) -> None:
    privacy = read_privacy(store, run.id)
    if _is_unprotected(model, wanted):
        privacy |= WITHOUT_DP | {"ledger": [], "faults": [*privacy["faults"], _UNPROTECTED.fault]}
    elif wanted.client is None and "clients" in model[0]:
        say("The run's scores are those of the clients' own models; --client NAME exports one.")
    against = [*privacy["faults"], *([_FAILED_AUDIT] if _failed_audit(run) else [])]
    readers = {reader.id for table in tables for reader in store.readers_of(table)} - {run.id}
    text = statement(run, privacy, against, len(readers))
    write_folder(wanted.out, model_files(*model) | {"privacy.md": text.encode()})
