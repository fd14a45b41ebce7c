"""`describe`: from settings to a folder with a cohort's table and curves, fit to be handed over."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from fl_dp.cohort.estimates import Description
from fl_dp.cohort.layout import By
from fl_dp.cohort.plan import SCHEMA_SHARE
from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.guarantee import faults
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.parsing.study_file import read_study
from fl_dp.config.report_options import ReportOptions
from fl_dp.config.sweeps.design import merged
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.errors import FlDpError, require
from fl_dp.exporting.folder import write_folder
from fl_dp.exporting.statement import statement
from fl_dp.reporting.page.write import write_page
from fl_dp.reporting.sections.cohort import cohort_sections
from fl_dp.runner.description import describe_table
from fl_dp.terminal import clock, warn
from fl_dp.tracking.descriptions import EXPERIMENT, read_description
from fl_dp.tracking.models import read_privacy
from fl_dp.tracking.runs import FINGERPRINT_TAG, StoredRun
from fl_dp.tracking.store import Store

# A description has no use for these groups, so no budget is spent to find their names.
_WITHOUT_GROUPS: Axes = {"dataset.protected": [None], "dataset.privileged": [None]}


def stated_settings(axes: Axes, by: str | None) -> tuple[Axes, By]:
    """Return the settings with those of any study's file, and what divides the cohort.

    That is `by`, or else what a file that was written for real sites has under `describe`.
    """
    if studies := axes.get("study"):
        require(len(studies) == 1, "study", studies[-1], "give one study's file.")
        axes = merged(read_study(studies[0]), {k: v for k, v in axes.items() if k != "study"})
    if "epsilon" not in axes:
        raise FlDpError("A description spends a budget, so state one, as in epsilon=0.5.")
    axes = {k: v for k, v in axes.items() if not k.startswith("dataset.bands")} | _WITHOUT_GROUPS
    (written, *_) = axes.pop("describe", ["exposure"])
    divided_by: Any = by or written
    require(divided_by in get_args(By), "--by", divided_by, "give exposure or site.")
    return axes, divided_by


def describe_here(axes: Axes, by: By, config_dir: str | Path | None) -> tuple[Store, StoredRun]:
    """Describe the table that the settings name, with simulated clients. Return the stored run."""
    setup = setup_to_describe(axes, config_dir)
    store = Store.at(setup.tracking.uri, EXPERIMENT).create()
    with clock("Counting the cohort"):
        return store, describe_table(store, setup, by)


def setup_to_describe(axes: Axes, config_dir: str | Path | None) -> Setup:
    """Return the one job of these settings, and refuse it if its ε would not cover the table."""
    defaults: Axes = {"seed": [None], "dataset.schema_share": [SCHEMA_SHARE]}
    setups = plan_sweep(Composer.standalone(config_dir), defaults | axes)
    if len(setups) > 1:
        raise FlDpError(f"These settings make {len(setups):,} jobs, and a description is one.")
    (setup,) = setups
    job, source = setup.job, setup.source
    require(not setup.basics.dry_run, "dry_run", "true", "a description trains nothing anyway.")
    advice = "a description adds Gaussian noise of its own; leave it unset."
    require(setup.names["mechanism"] == "dpsgd", "mechanism", setup.names["mechanism"], advice)
    require(setup.assembly.private, "epsilon", "inf", "a description needs a finite one.")
    advice = "a description has one epsilon for all the clients."
    require(not job.privacy.budgets, "privacy.budgets", job.privacy.budgets, advice)
    for key, rows in (("train_rows", source.train_rows), ("test_rows", source.test_rows)):
        is_stated = rows is not None and f"dataset.{key}" in axes
        require(not is_stated, f"dataset.{key}", rows, "a description is of all the rows.")
    if obstacles := faults(setup):
        listed = "".join(f"\n  {fault} {remedy}" for fault, remedy in obstacles)
        raise FlDpError(f"A description with these settings is not fit to be released:{listed}")
    return setup


def write_description(store: Store, run: StoredRun, out: Path) -> None:
    """Write a stored description's folder. It reads no row, and spends nothing."""
    description = Description.from_json(read_description(store, run.id))
    if description.table["value"].isna().any():
        warn(
            "The noise hides some groups or columns, whose statistics are left empty. Fewer "
            "columns, a larger epsilon or trust=secure_sum would show more.",
            kept=False,
        )
    privacy = read_privacy(store, run.id)
    if "schema" in privacy:
        warn(
            "Some columns were estimated, which took part of the budget. An estimated range cuts "
            "off the tails, so that a mean can shift and a standard deviation is too small, and "
            "rare values are pooled. Declare dataset.bounds and dataset.categories to avoid that.",
            kept=False,
        )
    others = {reader.id for reader in store.readers_of(run.tags[FINGERPRINT_TAG])} - {run.id}
    with TemporaryDirectory() as folder:
        sections = cohort_sections(description, privacy)
        write_page("The cohort", sections, Path(folder), ReportOptions(word=True))
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    # The statement is moved in first, so that no number is ever there without it.
    write_folder(out, {"privacy.md": statement(run, privacy, [], len(others)).encode()} | files)
