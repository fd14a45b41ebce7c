"""Hydra 1.3's documented command line: each item works, or is refused with the reason."""

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import fl_dp
from fl_dp.config import CONF
from tests.builders import people
from tests.processes import command, in_process


@pytest.fixture
def fl(monkeypatch, capsys):
    """Run the command line, check its exit status, and return what it printed."""

    def run(*arguments, status=0):
        result = in_process(monkeypatch, *arguments)
        printed = capsys.readouterr()
        assert (result or 0) == status, printed.err
        return printed.err if status else printed.out

    return run


def read(file):
    return yaml.safe_load(Path(file).read_text())


def write(file, text):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(text)


@pytest.mark.parametrize(
    ("override", "package", "values"),
    [
        ("+training.lr=0.1", "training.lr", [0.1]),
        ("++training.lr=0.1", "training.lr", [0.1]),
        ("training={lr:0.1}", "training.lr", [0.1]),
        ("+algorithm=fedprox", "algorithm.name", ["fedprox"]),
        ("rounds=${nodes}", "rounds", [15]),
        ("rounds=${oc.env:ROUNDS}", "rounds", [7]),
        ("dataset.protected=${hydra:job.name}", "dataset.protected", ["fl_dp"]),
        ("seed=choice(3,1)", "seed", [3, 1]),
        ("seed=range(1,6,2)", "seed", [1, 3, 5]),
        ("seed=sort(3,1,2,reverse=true)", "seed", [3, 2, 1]),
        ("seed=shuffle(range(4,5))", "seed", [4]),
        ("seed=tag(log,choice(1,2))", "seed", [1, 2]),
        ("seed=int(choice(1.5,2.5))", "seed", [1, 2]),
        ("+hydra.sweeper.params.seed='4,5'", "seed", [4, 5]),
        ("algorithm=glob(fedavg*)", "algorithm.name", ["fedavg", "fedavgm"]),
        ("algorithm=glob(feda*,exclude=*m)", "algorithm.name", ["fedavg"]),
    ],
)
def test_the_override_grammar(fl, monkeypatch, override, package, values):
    monkeypatch.setenv("ROUNDS", "7")
    printed = fl(override, "--cfg", "job", "-p", package)
    assert printed.split() == list(map(str, values))


def test_a_glob_covers_every_option_and_the_users_own(fl):
    write("mine/algorithm/copied.yaml", (CONF / "algorithm" / "fedprox.yaml").read_text())
    listed = fl("-m", "algorithm=glob(*)", "--dry-run", "-cd", "mine").splitlines()[:-1]
    names = ["copied", *(file.stem for file in (CONF / "algorithm").glob("*.yaml"))]
    assert listed == [f"algorithm={name}" for name in sorted(names)]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("~privacy.clip_norm", "nothing can be deleted"),
        ("~mechanism=dpsgd", "mechanism=none"),
        ("model@second=mlp", "a job has one model"),
        ("algorithm=[fedavg,fedprox]", "no such option"),
        ("training.lr=interval(0,1)", "hydra/sweeper=optuna"),
        ("training.lr=glob(*)", "this is no group"),
        ("algorithm=glob(z*)", "matches none of"),
        ("+fresh=1", "no such setting"),
        ("training.weight_decay=1e-4", "Did you mean 'training.l2'"),
        ("training.clip_norm=1", "Did you mean 'privacy.clip_norm'"),
        ("max_grad_norm=1", "Did you mean 'privacy.clip_norm'"),
        ("training.plateau=2", "Choose from: training.augment, "),
        ("--resolve", "goes with --cfg"),
        ("-p training", "goes with --cfg"),
        ("--cfg job -p trainig", "Did you mean 'training'"),
        ("--cfg job --info", "Give one of"),
        ("--run -m", "Give one of"),
        ("-cn other", "one primary config"),
        ("-cp .", "use --config-dir"),
        ("-cd absent", "not found"),
        ("--experimental-rerun config.pickle", "rerun=true"),
        ("-sc install=csh", "bash, zsh or fish"),
        ("hydra.mode=RUN", "every command is a sweep"),
        ("hydra.job.chdir=true", "found from the working folder"),
        (
            "+hydra.callbacks.log._target_=hydra.experimental.callbacks.LogJobReturnCallback",
            "has on_job_end, but jobs train together",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(fl, line, reason):
    assert reason in fl(*line.split(), status=2)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("--help", "what differential privacy costs"),
        ("-h --resolve", "what differential privacy costs"),
        ("--hydra-help", "--shell-completion"),
        ("--version", "Hydra 1.3"),
        ("--run --dry-run", "1 job; nothing was run"),
        ("--cfg job --resolve epsilon=3", "epsilon: 3"),
        ("--cfg=job -m epsilon=3,4", "---\nepsilon: 4"),
        ("-c job -p training training.l2=0.5", "# @package training\nlr: auto"),
        ("--cfg hydra epsilon=1,2 hydra.launcher.n_jobs=3 -p hydra.launcher", "n_jobs: 3"),
        ("--cfg hydra --resolve -p hydra.sweep", "dir: multirun/2"),
        ("--cfg all epsilon=3", "\nepsilon: 3"),
        ("--cfg all --resolve -p hydra.sweep.dir", "multirun/2"),
        ("--info", "Installed Hydra Plugins"),
        ("--info config", "rounds: 20"),
        ("--info defaults algorithm=fedprox", "algorithm/fedprox"),
        ("--info defaults-tree", "mechanism: dpsgd"),
        ("-i plugins", "GridSweeper"),
        ("--info searchpath", str(CONF)),
        ("-sc install=bash", "hydra_bash_completion fl-dp"),
        ("-sc install=zsh", "hydra_bash_completion fl-dp"),
        ("-sc install=fish", "complete -c fl-dp"),
        ("-sc uninstall=bash", "unset hydra_bash_completion"),
    ],
)
def test_the_flags_that_only_print(fl, line, text):
    assert text in fl(*line.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("fl-dp algorithm=fedavg", ["algorithm=fedavg", "algorithm=fedavgm"]),
        ("fl-dp -m epsilon=1,10 --dry-run training.bat", ["training.batch_size="]),
        ("fl-dp partition=dirichlet partition.al", ["partition.alpha="]),
        ("fl-dp --dry", []),
    ],
)
def test_completion(fl, monkeypatch, line, words):
    monkeypatch.setenv("COMP_LINE", line)
    assert fl("-sc", "query=bash").split() == words


@pytest.mark.slow
def test_completion_in_a_real_shell():
    script = """eval "$(fl-dp -sc install=bash)"
    COMP_LINE='fl-dp mechanism=cli' COMP_CWORD=1; hydra_bash_completion; echo ${COMPREPLY[@]}"""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout.split() == ["mechanism=client_level", "mechanism=clip_only"]


def test_other_folders_of_config_files(fl):
    write("mine/experiment/short.yaml", "# @package _global_\nrounds: 2")
    rounds = "--cfg", "job", "-p", "rounds"
    assert fl("experiment=short", "--config-dir=mine", *rounds).split() == ["2"]
    search_path = f"hydra.searchpath=[file://{Path('mine').resolve()}]"
    assert fl("experiment=short", search_path, *rounds).split() == ["2"]
    shutil.copytree(CONF, "whole")
    write("whole/config.yaml", (CONF / "config.yaml").read_text().replace("ds: 20", "ds: 6"))
    assert fl("-cp", "whole", "-cn", "config", *rounds).split() == ["6"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["packs", "basic"])
def test_a_sweeps_folder_has_its_config_overrides_and_log(fl, small, launcher):
    typed = [*small, "epsilon=1,10"]
    printed = fl("-m", *typed, f"hydra/launcher={launcher}")
    (folder,) = Path("multirun").glob("2*/*")
    assert read(folder / ".hydra/overrides.yaml") == typed
    config = read(folder / ".hydra/config.yaml")
    assert (config["epsilon"], config["rounds"], config["model"]["name"]) == ("???", 3, "logistic")
    section = read(folder / ".hydra/hydra.yaml")
    assert read(folder / "multirun.yaml") == section | config
    assert section["hydra"]["overrides"]["hydra"][0] == f"hydra/launcher={launcher}"
    log = (folder / "fl_dp.log").read_text().splitlines()
    assert [line for line in log if not line.startswith("Warning")] == printed.splitlines()
    assert "2 skipped" in fl(str(folder / ".hydra/config.yaml"), "epsilon=1,10")


@pytest.mark.slow
def test_the_folder_and_its_files_can_be_named_or_left_out(fl, small):
    fl(*small, "epsilon=2", "hydra.run.dir=out/${epsilon}", "hydra.job.name=mine")
    assert {"jobs.csv", "mine.log", ".hydra"} <= {file.name for file in Path("out/2.0").iterdir()}
    bare = "hydra.output_subdir=null", "hydra/job_logging=disabled", "hydra.sweep.dir=bare"
    loggers = [*logging.root.manager.loggerDict.values(), logging.root]
    with pytest.MonkeyPatch.context() as patch:
        for logger in (logger for logger in loggers if isinstance(logger, logging.Logger)):
            for name in ("disabled", "level", "handlers"):  # which Hydra is about to change
                patch.setattr(logger, name, getattr(logger, name))
        fl(*small, "epsilon=2", *bare)
    assert {file.name for file in Path("bare").iterdir()} == {"jobs.csv", "multirun.yaml"}
    assert "cannot be written" in fl(*small, "hydra.run.dir=people.csv", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subdir", "second"),
    [
        ("${hydra.job.num}", "1"),
        ("eps_${epsilon}/${hydra:runtime.choices.model}", "eps_10.0/logistic"),
        ("${hydra.job.override_dirname}", "epsilon=10,rounds=3"),
    ],
)
def test_each_job_can_have_a_folder(fl, small, subdir, second):
    others = ",".join(line.partition("=")[0] for line in small if "rounds" not in line)
    excluded = f"hydra.job.config.override_dirname.exclude_keys=[{others}]"
    fl(
        "-m",
        *small,
        "epsilon=1,10",
        "hydra.sweep.dir=out",
        f"hydra.sweep.subdir={subdir}",
        excluded,
    )
    assert read(f"out/{second}/.hydra/config.yaml")["epsilon"] == 10
    assert "1 skipped" in fl(f"out/{second}/.hydra/config.yaml")


@pytest.mark.slow
def test_the_folder_keeps_no_password_and_no_warning_about_rows(small, monkeypatch, capsys):
    table = people()
    table.assign(offer=table["hired"]).to_csv("people.csv", index=False)
    address = "+hydra.job.env_set.STORE=postgresql://me:hunter2@127.0.0.1/db"
    assert in_process(monkeypatch, *small, "hydra.run.dir=out", address) == 0
    (leak,) = [line for line in capsys.readouterr().err.splitlines() if "offer" in line]
    kept = "".join(file.read_text() for file in Path("out").rglob("*") if file.is_file())
    assert "postgresql://me" in kept and "hunter2" not in kept and leak not in kept


PLUG_IN = """
import logging, os
from dataclasses import dataclass
from pathlib import Path
from hydra.experimental.callback import Callback
from fl_dp.extend import Algorithm

@dataclass(frozen=True)
class Talking(Algorithm):
    def configure(self, parts):
        logging.getLogger("talking").debug("colour %s", os.environ.get("COLOUR"))
        return parts

class Ending(Callback):
    def on_multirun_end(self, config, **more):
        Path(config.hydra.sweep.dir, "ended").touch()
"""


@pytest.mark.slow
def test_logging_the_environment_and_a_sweeps_callback(small):
    write("talking.py", PLUG_IN)
    done = command(
        *small,
        "algorithm._target_=talking.Talking",
        "hydra.run.dir=out",
        "hydra.verbose=talking",
        "+hydra.job.env_set.COLOUR=red",
        "+hydra.callbacks.end._target_=talking.Ending",
    )
    assert "colour red" in done.stderr and Path("out/ended").exists()
    assert len(fl_dp.load_results()) == 1
