"""The command line: a sweep through Hydra, or one of the named commands."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_dp.errors import FlDpError, StoppedError, UnavailableError
from fl_dp.terminal import say, show_fallbacks_plainly
from fl_dp.tracking.clerk import start_clerk

if TYPE_CHECKING:
    from fl_dp.tracking.store import Store


def main() -> None:
    """Run the command line. An error that the user can mend is printed without a traceback.

    The exit status is 1 if a job failed or the machine stopped the work, 2 for a wrong setting or
    file, and 3 if a dataset is not available.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, so that users' modules are found
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    show_fallbacks_plainly()
    # The libraries' million objects last as long as the process. Searching them for garbage, while
    # they are imported and again at exit, would take a sixth of a short sweep.
    gc.set_threshold(1_000_000)
    atexit.register(_skip_last_collection)
    arguments = sys.argv[1:]
    commands: dict[str, Callable[[list[str]], None]] = {
        "ui": _ui,
        "report": _report,
        "export": _export,
        "describe": _describe,
        "rerun": _rerun,
        "check": _check,
        **{name: partial(_of_real_sites, name) for name in ("coordinate", "site", "trial", "keys")},
    }
    is_named = bool(arguments) and arguments[0] in commands
    stores_runs = not is_named or arguments[0] in ("report", "export", "rerun")
    try:
        if stores_runs and not {"-h", "--help", "--dry-run"} & set(arguments):
            start_clerk()
        if is_named:
            commands[arguments[0]](arguments[1:])
        else:
            _sweep(arguments)
    except FlDpError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit({StoppedError: 1, UnavailableError: 3}.get(type(error), 2))
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _skip_last_collection() -> None:
    """Spare the interpreter its last garbage collection, at exit."""
    if "triton" not in sys.modules:  # it would list its uncollected objects as leaks
        gc.freeze()


def _sweep(arguments: list[str]) -> None:
    """Run the job or the sweep that Hydra's overrides describe."""
    from fl_dp.config.composing.command import run_hydra

    run_hydra(arguments, _run_one_pack)


def _run_one_pack(config: Any) -> object:
    """Run one pack of jobs, as Hydra's task function. Only launchers other than ours call it."""
    from fl_dp.runner.clusters import run_on_a_free_gpu
    from fl_dp.runner.pack_files import read_pack

    if "pack" not in config:
        raise FlDpError("fl_dp needs its own sweeper or its own launcher; leave one as it is.")
    return run_on_a_free_gpu(read_pack(Path(bytes.fromhex(config.pack).decode())))


def _parse_with_store(parser: argparse.ArgumentParser, arguments: list[str]) -> tuple[Any, "Store"]:
    """Parse a command's options, and find the store that its `tracking` settings name."""
    from fl_dp.config.parsing.python import tracking_from
    from fl_dp.tracking.store import Store

    parser.add_argument("settings", nargs="*", metavar="tracking.uri=URI")
    options = parser.parse_intermixed_args(arguments)
    return options, Store.at(*tracking_from(options.settings, {}))


def _ui(arguments: list[str]) -> None:
    """`fl-dp ui`: serve MLflow's UI for a local store, or print the links to a server's."""
    parser = argparse.ArgumentParser("fl-dp ui", description="MLflow's UI, on 127.0.0.1.")
    parser.add_argument("--port", type=int, default=5000)
    options, store = _parse_with_store(parser, arguments)
    from fl_dp.tracking.ui import links, serve

    if not store.served:
        serve(store, options.port)
        return
    say(f"The tracking server has its own UI, at {store.shown}")
    for name, link in links(store).items():
        say(f"  {name}: {store.shown.rstrip('/')}/{link}")


def _report(arguments: list[str]) -> None:
    """`fl-dp report`: write an experiment's report, and print the path of its page."""
    from fl_dp.config.report_options import ReportOptions

    parser = argparse.ArgumentParser("fl-dp report", description="Figures and tables.")
    parser.add_argument("name", help="an MLflow experiment, such as fl_dp, or a study's YAML file")
    parser.add_argument("settings", nargs="*", metavar="tracking.uri=URI")
    for option in fields(ReportOptions):
        flags = [f"--{option.name.replace('_', '-')}"]
        if option.name == "limits":
            flags.append("--limit")
        action = {tuple: "append", bool: "store_true"}.get(type(option.default), "store")
        parser.add_argument(*flags, action=action, default=argparse.SUPPRESS, **option.metadata)
    options = vars(parser.parse_intermixed_args(arguments))
    from fl_dp.papers.reports import report_on

    name = options.pop("name")
    settings = options.pop("settings")
    print(report_on(name, settings, options).page)


def _export(arguments: list[str]) -> None:
    """`fl-dp export`: write a model that can be handed over."""
    about = (
        "A model to hand over, with a statement of its privacy. Give a run's id, or a job's "
        "settings. A simulation is trained once more, with secret noise."
    )
    parser = argparse.ArgumentParser("fl-dp export", description=about)
    run_help = "a run's id, as in jobs.csv or MLflow's UI; then any settings, as key=value"
    parser.add_argument("settings", nargs="+", metavar="RUN", help=run_help)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a new folder")
    parser.add_argument("--force", action="store_true", help="the run's own model, whatever its ε")
    losses_help = "go on even if the noise drops a column or merges values that a study would have"
    parser.add_argument("--accept-losses", action="store_true", help=losses_help)
    parser.add_argument("--client", metavar="NAME", help="that client's own model, if it has one")
    parser.add_argument("--config-dir", metavar="DIR", help="the folder of your own YAML files")
    options = parser.parse_intermixed_args(arguments)
    from fl_dp.api import export

    first, *others = options.settings
    run, settings = (None, options.settings) if "=" in first else (first, others)
    export(
        run,
        options.out,
        *settings,
        force=options.force,
        accept_losses=options.accept_losses,
        client=options.client,
        config_dir=options.config_dir,
    )
    say(f"Exported. Read {options.out / 'privacy.md'} before you hand it over.")


def _describe(arguments: list[str]) -> None:
    """`fl-dp describe`: write a cohort's table and curves, which can be handed over."""
    about = "A cohort's table and curves, with secret noise and a statement of their privacy."
    parser = argparse.ArgumentParser("fl-dp describe", description=about)
    settings_help = "a study's YAML file, or settings as key=value; they must state epsilon"
    parser.add_argument("settings", nargs="+", metavar="SETTINGS", help=settings_help)
    one = parser.add_mutually_exclusive_group(required=True)
    one.add_argument("--out", type=Path, metavar="DIR", help="a new folder")
    write_help = "only write the study as a file for the sites to approve"
    one.add_argument("--write", type=Path, metavar="FILE", help=write_help)
    parser.add_argument("--by", choices=["exposure", "site"], help="by default, dataset.exposure")
    network_help = "ask the real sites that this coordinator's file names"
    parser.add_argument("--network", type=Path, metavar="FILE", help=network_help)
    parser.add_argument("--config-dir", metavar="DIR", help="the folder of your own YAML files")
    options = parser.parse_intermixed_args(arguments)
    if options.write and not options.network:
        parser.error("--write needs --network, whose file names the sites")
    if options.network:
        _require_extra_for_sites()
    if options.write:
        from fl_dp.config.parsing.python import axes_from
        from fl_dp.describing import stated_settings
        from fl_dp.network.describer import write_for_sites

        axes, by = stated_settings(axes_from(options.settings, {}, sweeps=False), options.by)
        write_for_sites(axes, by, options.network, options.write)
        return
    from fl_dp.api import describe

    where = {"network": options.network, "config_dir": options.config_dir}
    describe(options.out, *options.settings, by=options.by, **where)
    say(f"Open {options.out / 'index.html'}, and read privacy.md before you hand it over.")


def _rerun(arguments: list[str]) -> None:
    """`fl-dp rerun`: train stored runs again, and exit with the status of that sweep."""
    about = "Train stored runs again from the store alone, in an experiment of their own."
    parser = argparse.ArgumentParser("fl-dp rerun", description=about)
    parser.add_argument("name", metavar="RUN", help="a run's id, or an experiment for all its runs")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="such as dataset.path")
    code_help = "run the Python files that the runs hold"
    parser.add_argument("--stored-code", action="store_true", help=code_help)
    options = parser.parse_intermixed_args(arguments)
    from fl_dp.config.parsing.overrides import parse
    from fl_dp.runner.rerun import rerun

    if status := rerun(options.name, parse(options.settings), options.stored_code):
        sys.exit(status)


def _of_real_sites(name: str, arguments: list[str]) -> None:
    """Run one of the commands for real sites, whose libraries are an extra."""
    _require_extra_for_sites()
    import_module("fl_dp.network.command_line").COMMANDS[name](arguments)


def _require_extra_for_sites() -> None:
    if not (find_spec("grpc") and find_spec("cryptography")):
        raise FlDpError("Real sites need an extra. In fl_dp's folder, run pip install '.[sites]'.")


def _check(arguments: list[str]) -> None:
    """`fl-dp check`: test and time each engine on each device, and exit with 1 if any fails."""
    about = "Test each engine that this machine has against Opacus, and time it."
    argparse.ArgumentParser("fl-dp check", description=about).parse_args(arguments)
    from fl_dp.engines import select, verdicts

    say("On synthetic rows: Opacus's weights and scores; noise of the planned size, fresh at every")
    say("step; and no row beyond the clip norm. The speed is for a 74-64-32-2 MLP, batches of 256.")
    say("`modules` is the tensor engine on any other module, here one with a convolution.")
    say(f"\n{'device':8}{'engine':8}{'steps a second':>14}  result")
    failed = False
    devices = ("cpu", *select.gpus())
    for device, engine in product(devices, ("lanes", "tensor", "modules", "opacus")):
        check = verdicts.run_check if device == "cpu" else partial(verdicts.on_gpu, again=True)
        failure, speed = check(engine, device)
        result = f"{'-':>14}  FAILED: {failure}" if failure else f"{speed:>14,.0f}  passed"
        say(f"{device:8}{engine:8}{result}")
        failed |= bool(failure)
    sys.exit(int(failed))
