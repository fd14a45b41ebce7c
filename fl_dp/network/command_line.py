"""The options of the commands for real sites. Each imports its work only once they are parsed."""

import argparse
from pathlib import Path
from typing import Any

from fl_dp.errors import FlDpError
from fl_dp.terminal import say

_GOES_WITH = {
    "despite": ("check", "approve"),
    "again": ("approve",),
    "lost": ("restored",),
    "forget": ("new_ledger",),
}


def _coordinate(arguments: list[str]) -> None:
    """`fl-dp coordinate`: run a study on real sites, as their coordinator."""
    parser = argparse.ArgumentParser("fl-dp coordinate", description="Run a study on real sites.")
    parser.add_argument("study", help="a study's YAML file, or the id of a run to repeat there")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    network_help = "its address, certificates and sites"
    parser.add_argument("--network", type=Path, default=Path("coordinator.yaml"), help=network_help)
    only = parser.add_mutually_exclusive_group()
    write_help = "only write the study as a file for the sites to approve"
    only.add_argument("--write", type=Path, metavar="FILE", help=write_help)
    finish_help = "ask no site, and keep the model of the rounds so far"
    only.add_argument("--finish", action="store_true", help=finish_help)
    options = parser.parse_intermixed_args(arguments)
    from fl_dp.network import commands
    from fl_dp.network.endpoint import CoordinatorFile

    axes = commands.study_axes(options.study, options.settings)
    if options.write:
        commands.write_study(axes, CoordinatorFile.read(options.network).sites, options.write)
    else:
        commands.coordinate(axes, options.network, options.finish)


def _site(arguments: list[str]) -> None:
    """`fl-dp site`: take part in studies as a site, or check, approve and look back on them."""
    parser = argparse.ArgumentParser("fl-dp site", description="Take part in studies, as a site.")
    parser.add_argument("file", type=Path, help="its table, its limits and the coordinator")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--once", action="store_true", help="stop when one study has finished")
    only.add_argument("--check", metavar="STUDY", help="only see whether the table fits a study")
    only.add_argument("--approve", metavar="STUDY", help="check a study, and let the site join it")
    only.add_argument("--withdraw", action="store_true", help="end all approvals and open studies")
    only.add_argument("--spent", action="store_true", help="only show its ledger's charges")
    only.add_argument("--log", action="store_true", help="only show what was asked and sent")
    only.add_argument("--new-ledger", action="store_true", help="only start an empty ledger")
    only.add_argument("--restored", action="store_true", help="accept an older copy of the ledger")
    despite_help = "this column's difference from the study is real"
    parser.add_argument("--despite", action="append", metavar="COLUMN", help=despite_help)
    parser.add_argument("--again", action="store_true", help="approve a study a second time")
    lost_help = "with --restored: what the copy lacks, if this machine cannot tell"
    parser.add_argument("--lost", nargs=2, type=float, metavar=("EPSILON", "DELTA"), help=lost_help)
    forget_help = "with --new-ledger: forget what has been spent, as for public data"
    parser.add_argument("--forget", action="store_true", help=forget_help)
    options = parser.parse_args(arguments)
    for option, needed in _GOES_WITH.items():
        if getattr(options, option) and not any(getattr(options, name) for name in needed):
            parser.error(f"--{option} goes with --{' or --'.join(needed).replace('_', '-')}")
    from fl_dp.network import site_commands

    file, despite = options.file, options.despite or ()
    if options.check:
        site_commands.check_study(file, _settings_in(options.check), despite)
    elif options.approve:
        site_commands.approve_study(file, _settings_in(options.approve), despite, options.again)
    elif options.withdraw:
        site_commands.withdraw(file)
    elif options.spent:
        site_commands.show_spent(file)
    elif options.log:
        site_commands.show_log(file)
    elif options.new_ledger:
        site_commands.new_ledger(file, options.forget)
    elif options.restored:
        site_commands.accept_restored(file, options.lost)
    else:
        site_commands.run_site(file, options.once)


def _settings_in(study: str) -> dict[str, Any]:
    """The settings that a coordinator will send for a study's file, which comes from outside."""
    from fl_dp.network.settings import settings_to_approve

    return settings_to_approve(Path(study))


def _trial(arguments: list[str]) -> None:
    """`fl-dp trial`: write the files with which one person can try a study on real sites."""
    about = "Write certificates and YAML files for a coordinator, and for a site for each table."
    parser = argparse.ArgumentParser("fl-dp trial", description=about)
    parser.add_argument("tables", nargs="+", metavar="[NAME=]FILE")
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a new folder")
    parser.add_argument("--epsilon", type=float, required=True, help="the most a site ever spends")
    parser.add_argument("--delta", type=float, default=1e-4, help="likewise; by default 1e-4")
    parser.add_argument("--secure-sum", action="store_true", help="sites accept that trust too")
    parser.add_argument("--address", default="127.0.0.1:9092", help="the coordinator's HOST:PORT")
    parser.add_argument("--columns", default="", metavar="A,B", help="for files without a header")
    unit = parser.add_mutually_exclusive_group()
    unit.add_argument("--person", metavar="COLUMN", help="ε protects the people that it names")
    unit.add_argument("--unit", choices=["row"], help="ε protects rows, as nobody has two")
    approve_help = "each site offers this study's columns, checks it and approves it"
    parser.add_argument("--approve", metavar="STUDY", help=approve_help)
    ledgers_help = "forget what has been spent on these tables, as for public data"
    parser.add_argument("--new-ledgers", action="store_true", help=ledgers_help)
    options = parser.parse_intermixed_args(arguments)
    if options.approve and not (options.person or options.unit):
        parser.error("--approve needs --person COLUMN, or --unit row if nobody has two rows")
    from fl_dp.network import site_commands, tables
    from fl_dp.network.settings import setup_of, without_sites
    from fl_dp.network.trial import make_trial

    files = dict(map(_site_and_table, options.tables))
    if len(files) < len(options.tables):
        raise FlDpError("Two sites have one name. Give each its own, as NAME=FILE.")
    trust = ["local", "secure_sum"] if options.secure_sum else ["local"]
    limits = {"epsilon": options.epsilon, "delta": options.delta, "trust": trust}
    settings = _settings_in(options.approve) if options.approve else None
    if settings:
        limits["columns"] = tables.columns_of(setup_of(without_sites(settings)))
    reading = {"person": options.person, "unit": options.unit}
    reading["columns"] = options.columns.split(",") if options.columns else None
    reading = {key: value for key, value in reading.items() if value}
    sites = make_trial(options.out, files, options.address, limits, reading, options.new_ledgers)
    if settings:
        site_commands.approve_at_all(sites, settings)
    else:
        say(
            f"In each {options.out / 'sites' / 'NAME' / 'site.yaml'}, list the columns that the "
            "site offers under limits.columns. Then run `site FILE --approve STUDY`."
        )


def _site_and_table(argument: str) -> tuple[str, Path]:
    """Read `[NAME=]FILE` as a site's name and its table. The name defaults to the file's stem."""
    if Path(argument).exists():  # a file's own name may contain "="
        name, path = "", argument
    else:
        name, _, path = argument.rpartition("=")
    return name or Path(path).stem, Path(path)


def _keys(arguments: list[str]) -> None:
    """`fl-dp keys`: make, sign and compare the parties' keys."""
    from fl_dp.network.keys_command import main

    main(arguments)


COMMANDS = {"coordinate": _coordinate, "site": _site, "trial": _trial, "keys": _keys}
