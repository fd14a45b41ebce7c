"""The command line: a sweep through Hydra, or the `ui` and `report` commands."""

import argparse
import io
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_dp.config import CONF
from fl_dp.errors import FlDpError, UnavailableError

if TYPE_CHECKING:
    from fl_dp.tracking.store import Store

_TAKES_A_VALUE = ("--cfg", "-c", "--package", "-p", "--info", "-i", "--config-dir", "-cd")
_ALSO_TAKES_ONE = ("--config-path", "-cp", "--config-name", "-cn")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, so that users' modules are found
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    arguments = sys.argv[1:]
    try:
        if command := {"ui": _ui, "report": _report}.get("".join(arguments[:1])):
            command(arguments[1:])
        else:
            _sweep(arguments)
    except FlDpError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(3 if isinstance(error, UnavailableError) else 2)
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _sweep(arguments: list[str]) -> None:
    import hydra

    from fl_dp.config.compose import CONFIG_ERRORS, brief

    sys.argv[1:] = _for_hydra(arguments)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and not Hydra's printer
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(_run_one_pack)()
    except CONFIG_ERRORS as error:
        raise FlDpError(brief(error)) from error


def _for_hydra(arguments: list[str]) -> list[str]:
    """Flags first, since Hydra's parser wants all the overrides together."""
    from fl_dp.config.overrides import for_hydra

    flags, overrides, rest = [], [], iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            overrides.append(argument)
        elif argument == "--dry-run":
            overrides.append("dry_run=true")
        elif argument in (*_TAKES_A_VALUE, *_ALSO_TAKES_ONE):
            value = next(rest, "all")
            if argument in ("--cfg", "-c") and value == "job":
                overrides.append("dry_run=settings")
            else:
                flags += [argument, value]
        else:
            flags.append(argument)
    return flags + [for_hydra(override) for override in overrides]


def _run_one_pack(config: Any) -> object:
    """Hydra's task function. Only launchers other than ours call it."""
    from fl_dp.runner.dispatch import run_pack_file

    if "pack" not in config:
        raise FlDpError("fl_dp needs its own sweeper or its own launcher; leave one as it is.")
    return run_pack_file(config.pack)


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> tuple[Any, "Store"]:
    from fl_dp.config.python import store_from

    parser.add_argument("settings", nargs="*", metavar="tracking.uri=URI")
    options = parser.parse_intermixed_args(arguments)
    return options, store_from(options.settings, {}, getattr(options, "name", None))


def _ui(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("fl-dp ui", description="MLflow's UI, on 127.0.0.1.")
    parser.add_argument("--port", type=int, default=5000)
    options, store = _parse(parser, arguments)
    if store.served:
        print(f"The tracking server has its own UI: {store.shown}")
        return
    from fl_dp.tracking.ui import serve

    serve(store, options.port)


def _report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("fl-dp report", description="Figures and tables.")
    parser.add_argument("name", help="an MLflow experiment, such as fl_dp or amiri2022")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: reports/NAME")
    parser.add_argument(
        "--limit",
        action="append",
        default=[],
        help="list the best settings within a limit, as in 'epsilon<=3'; may be repeated",
    )
    parser.add_argument("--best", metavar="METRIC", default="f1", help="what best means (f1)")
    options, store = _parse(parser, arguments)
    from fl_dp.reporting.build import write_report

    print(write_report(store, options.out, options.limit, options.best))
