"""The options of the commands for real sites. Each imports its work only once they are parsed."""

import argparse
from pathlib import Path

from fl_dp.errors import FlDpError
from fl_dp.terminal import say


def _coordinate(arguments: list[str]) -> None:
    """`fl-dp coordinate`: run a study on real sites, as their coordinator."""
    parser = argparse.ArgumentParser("fl-dp coordinate", description="Run a study on real sites.")
    parser.add_argument("study", help="a study's YAML file, or the id of a run to repeat there")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    network_help = "its address, certificates and sites"
    parser.add_argument("--network", type=Path, default=Path("coordinator.yaml"), help=network_help)
    options = parser.parse_intermixed_args(arguments)
    from fl_dp.network.commands import coordinate

    coordinate(options.study, options.settings, options.network)


def _site(arguments: list[str]) -> None:
    """`fl-dp site`: take part in a study as a site, or show or start the site's ledger."""
    parser = argparse.ArgumentParser("fl-dp site", description="Take part in a study, as a site.")
    parser.add_argument("file", type=Path, help="its table, its limits and the coordinator")
    parser.add_argument("--spent", action="store_true", help="only show its ledger")
    parser.add_argument("--new-ledger", action="store_true", help="only start an empty ledger")
    options = parser.parse_args(arguments)
    from fl_dp.network import commands, files, spending

    if options.new_ledger:
        spending.start_ledger(files.SiteFile.read(options.file).ledger)
    if options.spent or options.new_ledger:
        commands.show_spent(options.file)
    else:
        commands.run_site(options.file)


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
    options = parser.parse_intermixed_args(arguments)
    from fl_dp.network.trial import make_trial

    tables = dict(map(_site_and_table, options.tables))
    if len(tables) < len(options.tables):
        raise FlDpError("Two sites have one name. Give each its own, as NAME=FILE.")
    trust = ["local", "secure_sum"] if options.secure_sum else ["local"]
    limits = {"epsilon": options.epsilon, "delta": options.delta, "trust": trust}
    columns = options.columns.split(",") if options.columns else []
    make_trial(options.out, tables, options.address, limits, columns)
    say(f"Read each {options.out / 'sites' / 'NAME' / 'site.yaml'}: it offers all its columns.")


def _site_and_table(argument: str) -> tuple[str, Path]:
    """Read `[NAME=]FILE` as a site's name and its table. The name defaults to the file's stem."""
    if Path(argument).exists():  # a file's own name may contain "="
        name, path = "", argument
    else:
        name, _, path = argument.rpartition("=")
    return name or Path(path).stem, Path(path)


def _keys(arguments: list[str]) -> None:
    """`fl-dp keys`: make, sign and compare the parties' keys."""
    from fl_dp.network.keys_command import main  # type: ignore[import-not-found]

    main(arguments)


COMMANDS = {"coordinate": _coordinate, "site": _site, "trial": _trial, "keys": _keys}
