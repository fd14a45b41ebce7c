"""What the command `site` does, with each of its options."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from fl_dp.errors import FlDpError, require
from fl_dp.federated.automatic import DELTA, PROVISIONAL
from fl_dp.network import tables
from fl_dp.network.approvals import Approvals
from fl_dp.network.checking import check
from fl_dp.network.files import SiteFile
from fl_dp.network.ledger_file import LedgerFile, start_ledger
from fl_dp.network.machine_memory import ledger_of, remember_ledger
from fl_dp.network.settings import DESCRIBE, SITES, Settings, setup_of, without_sites
from fl_dp.network.site import Site, has_spent, require_allowed, require_one_ledger, say_total
from fl_dp.network.spending import Charge, Spending
from fl_dp.terminal import say, warn


def run_site(path: Path, once: bool = False) -> None:
    """Answer the coordinator, study after study or, with `once`, until one has finished."""
    from fl_dp.network.transport import serve

    with closing(Site(SiteFile.read(path))) as site:
        serve(site.file, site.answer, lambda: once and site.finished)
        if site.joined:  # it was never told that the study has finished
            site.show_results()


def check_study(
    path: Path, settings: Settings, despite: Collection[str] = (), again: bool = False
) -> None:
    """Print how the site's table fits a study, and what that would cost. Fail if it cannot join.

    The columns in `despite` are ones whose difference the operator knows to be real. With
    `again`, the study is one more, even if one with these settings is open.
    """
    with _opened(path) as (file, spending):
        file.require_unit()
        setup = setup_of(without_sites(settings))
        require_allowed(file, setup)
        require_one_ledger(file, spending.ledger)
        spending.require_latest()
        checked = check(file.table, setup)
        say(f"{file.name}'s table, as this study would read it. None of this leaves the site.\n")
        say(checked.columns.to_string(justify="left"))
        say("\n".join(["", *(line.strip() for line in checked.outcome), ""]))

        sites = ", ".join(settings.get(SITES, ["any sites"]))
        privacy, unit = setup.job.privacy, "person" if file.table.person else "row"
        delta = PROVISIONAL[DELTA] if DELTA in setup.job.automatic else privacy.delta
        say(
            f"The study costs at most ε = {privacy.epsilon:g} and δ = {delta:g} for each {unit}, "
            f"with trust={setup.job.trust.name}, among {sites}."
        )
        if by := settings.get(DESCRIBE):
            say(f"It trains no model. It releases noisy counts of all the rows, by {by}.")
        if undeclared := [name for names in tables.undeclared(setup) for name in names]:
            warn(
                f"The study does not declare {', '.join(undeclared)}. To estimate that takes some "
                "thousands of rows at all the sites together. With fewer it fails, and up to half "
                "of this ε is spent for nothing, so ask the coordinator to declare what it can.",
                kept=False,
            )
        say_total(file, spending)
        if again or not Approvals(spending.ledger).open_study(settings):
            spending.check(Charge("", "", "", privacy.epsilon, delta, "", ""))
    if misfits := [misfit for misfit in checked.misfits if misfit.column not in despite]:
        listed = "".join(f"\n  {misfit.column}: {misfit.text}." for misfit in misfits)
        raise FlDpError(
            f"{file.name}'s table does not fit this study:{listed}\n"
            "If a difference is real, add --despite COLUMN."
        )
    say("The table fits this study.")


def approve_study(
    path: Path, settings: Settings, despite: Collection[str] = (), again: bool = False
) -> None:
    """Check a study, and let the site join it once."""
    with _opened(path) as (file, spending):
        approvals = Approvals(spending.ledger)
        if not again:
            approvals.require_unpaid(settings)
        check_study(path, settings, despite, again)
        approvals.add(settings, file.table, again)
        if despite:
            spending.ledger.note(None, f"That approval was despite {', '.join(despite)}.")
        if not again and (study := approvals.open_study(settings)):
            say(f"This study began as {study[:8]}, and goes on. For a second one, add --again.")
        else:
            say(f"{file.name} has approved it, and will join when the coordinator proposes it.")


def approve_at_all(sites: Mapping[str, Path], settings: Settings) -> None:
    """Approve a study at each of a trial's sites, and fail afterwards if any does not fit."""
    unfit = []
    for name, path in sites.items():
        try:
            approve_study(path, settings)
        except FlDpError as error:
            warn(str(error), kept=False)
            unfit.append(f"{name} ({path})")
        say()
    if unfit:
        raise FlDpError(
            f"The trial was written, but {', '.join(unfit)} did not approve. Mend each such file, "
            "and run `site FILE --approve STUDY`."
        )


def show_spent(path: Path) -> None:
    """Print each charge in a site's ledger, and their total."""
    with _opened(path) as (file, spending):
        if len(table := spending.charges()):
            table = table.assign(study=table["study"].str[:8])
            shown = table[["time", "study", "part", "rows", "epsilon", "delta"]]
            say(shown.to_string(index=False, float_format="{:.3g}".format))
        say_total(file, spending)
        try:
            spending.require_latest()
        except FlDpError as error:
            warn(str(error), kept=False)


def show_log(path: Path) -> None:
    """Print who asked the site for what and when, what was approved, and what was sent."""
    with _opened(path) as (_, spending):
        say(f"{'time (UTC)':19}  {'study':8}  event")
        for time, study, event in spending.ledger.log():
            say(f"{time:19}  {study[:8]:8}  {' '.join(event.split())}")


def withdraw(path: Path) -> None:
    """End all of a site's approvals. A running site refuses the next request of an open study."""
    with _opened(path) as (file, spending):
        Approvals(spending.ledger).withdraw_all()
        spending.ledger.note(None, "Its operator withdrew all approvals.")
    say(f"{file.name} has withdrawn all its approvals. What it has been charged stays charged.")


def new_ledger(path: Path, forget: bool = False) -> None:
    """Start an empty ledger for a table that has not been used, or with `forget` for any."""
    file = SiteFile.read(path)
    earlier = ledger_of(file.table.path)
    if earlier and not forget and (not earlier.exists() or has_spent(earlier)):
        raise FlDpError(
            f"What has been spent on {file.table.path} is in the ledger {earlier}. Name that one "
            "as `ledger`, or restore it. Only if the table is public or invented, add --forget."
        )
    start_ledger(file.ledger)
    remember_ledger(file.table.path, file.ledger)
    show_spent(path)


def accept_restored(path: Path, lost: Sequence[float] | None = None) -> None:
    """Go on with an older copy of the ledger: charge what it lacks, and end every open study.

    `lost` is the ε and δ that the operator knows it to lack.
    """
    require(all(0 <= each < math.inf for each in lost or ()), "--lost", lost, "give 0 or more.")
    with _opened(path) as (file, spending):
        if lost is None and not spending.is_behind():
            raise FlDpError(
                "This machine remembers nothing that the ledger lacks, but its memory may have "
                "been restored too. Ask the coordinators which studies came after the copy, and "
                "add --lost EPSILON DELTA with their total, or --lost 0 0."
            )
        approvals = Approvals(spending.ledger)
        approvals.withdraw_all()
        approvals.end(*spending.studies_begun())
        spending.accept_restored(*lost or (0.0, 0.0))
        spending.ledger.note(None, "Its operator accepted this ledger as restored from a copy.")
        say("All of its studies and approvals have ended. New studies need new approvals.")
        say_total(file, spending)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[SiteFile, Spending]]:
    file = SiteFile.read(path)
    with closing(LedgerFile(file.ledger)) as ledger:
        yield file, Spending(ledger, file.limits.epsilon, file.limits.delta)
