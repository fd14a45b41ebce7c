"""The manual against the code: its links, its reference, and every fenced block."""

import argparse
import ast
import dataclasses
import os
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache, partial, reduce
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import yaml

import fl_dp
from fl_dp import extend
from fl_dp.config import COMPONENTS, CONF
from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.build import build
from fl_dp.config.report_options import ReportOptions
from fl_dp.evaluation.metrics import BUILT_IN
from tests.processes import in_process

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
TUTORIAL = DOCS / "tutorial.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
SUBCOMMANDS = "ui", "report", "export", "describe", "rerun", "check"
SUBCOMMANDS += "coordinate", "site", "trial", "keys"
SECTIONS = *COMPONENTS, "training", "privacy", "tracking"


def prose(page):
    return FENCE.sub("", page.read_text())


def blocks(language, pages=PAGES):
    found = ((page, *block) for page in pages for block in FENCE.findall(page.read_text()))
    return [(page, text) for page, kind, text in found if kind == language]


def commands(pages):
    return [
        (page, shlex.split(line, comments=True))
        for page, text in blocks("bash", pages)
        for line in text.replace("\\\n", " ").splitlines()
    ]


def cases(pairs):
    return [pytest.param(*pair, id=f"{pair[0].stem}-{n}") for n, pair in enumerate(pairs)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    for link in re.findall(r'(?:\]\(|src=")([^)"\s]+)', prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page.resolve(), anchor


def test_every_link_and_image_resolves():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links(PAGES[0])}


def test_a_newcomer_needs_under_three_thousand_words():
    def words(page):
        return len(page.read_text().split())

    start = sum(map(words, (PAGES[0], TUTORIAL, DOCS / "glossary.md")))
    for task in ("compare", "sites", "real_sites", "extending"):
        assert start + words(DOCS / f"{task}.md") < 3000


@cache
def settings_of_the_code():
    """Each option is built with what it needs, and says which settings it takes."""
    linear = {"model": "logistic"}
    needs = {
        ("dataset", "table"): {"dataset.path": "people.csv", "dataset.target": "hired"},
        ("model", "trees"): {"mechanism": "none", "nodes": 1, "rounds": 1},
        ("model", "custom"): {"model._target_": "torch.nn.Linear"},
        **{("mechanism", name): linear for name in ("output", "output_paper", "objective")},
    }
    composer, known = Composer.standalone(), set()
    for group in COMPONENTS:
        for file in (CONF / group).glob("*.yaml"):
            known |= build(composer, {group: file.stem} | needs.get((group, file.stem), {})).known
    # From Python `data=` sets the first; the others are how an option's own name is kept.
    return known - {"dataset.frame", "encoder.model", "model.name"}


def settings_named_in(pages):
    """`.beta1` after `algorithm.server_lr` is short for `algorithm.beta1`."""
    named = set()
    for line in (line for page in pages for line in prose(page).splitlines()):
        section = None
        for code in re.findall(r"`([^`]+)`", line):
            for word in code.replace("'", "").split():
                key = re.match(r"[\w.]*", word)[0]
                if key.startswith(".") and section and "/" not in word:
                    key = section + key
                is_setting = "." in key and key.split(".")[0] in SECTIONS and "=" not in word
                section = key.split(".")[0] if is_setting else None
                named.add(".".join(key.split(".")[:2]))
    return named


@pytest.mark.slow
def test_every_setting_is_documented():
    pages = [DOCS / "privacy.md", *(DOCS / "reference").glob("*.md")]
    assert not settings_of_the_code() - settings_named_in(pages)


@pytest.mark.slow
def test_every_documented_setting_exists():
    named = settings_named_in([page for page in PAGES if page.name != "CHANGELOG.md"])
    dotted = {key for key in named if "." in key and key.split(".")[0] in SECTIONS}
    files = {"privacy.json", "privacy.md", "model.pt2"}
    tags = {"privacy.guarantee", "privacy.trust", "privacy.noise", "privacy.lost_runs"}
    tags |= {"privacy.revision", "tune.chosen", "tune.trial_noise", "audit.verdict"}
    passed_to_a_users_module = {"model.", "model.width"}
    assert not dotted - settings_of_the_code() - files - tags - passed_to_a_users_module


def settings_table(heading):
    """The first cell of each row in a section of the settings' page, with the rest of the row."""
    text = prose(DOCS / "reference" / "settings.md").split(f"## {heading}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"^\| (`.*?) \|(.*)", text.partition("|---|")[2], re.M))


@pytest.mark.slow
def test_the_table_of_settings_has_just_the_options_in_conf():
    rows = {key.strip("`"): rest for key, rest in settings_table("The run").items()}
    assert set(COMPONENTS) <= rows.keys() <= settings_of_the_code()
    for group in COMPONENTS:
        default, values = rows[group].split("|", 1)
        listed = set(re.findall(r"`(\w+)`", values)) | set(re.findall(r"`(\w+)`", default)[:1])
        assert listed == {file.stem for file in (CONF / group).glob("*.yaml")}, group
    presets = set(re.findall(r"`(\w+)`", " ".join(settings_table("Presets"))))
    assert presets == {file.stem for file in (CONF / "experiment").glob("*.yaml")}


def test_the_table_of_settings_has_the_defaults_in_conf():
    config = yaml.safe_load((CONF / "config.yaml").read_text())
    rows = settings_table("The run")
    for key, value in config.items():
        if f"`{key}`" in rows:
            assert yaml.safe_load(rows[f"`{key}`"].split("|")[0].strip(" `")) == value, key


def test_every_task_and_option_of_a_report_is_documented():
    for file in (CONF / "task").glob("*.yaml"):
        assert f"| `{file.stem}` |" in prose(DOCS / "reference" / "outcomes.md")
    for option in dataclasses.fields(ReportOptions):
        assert f"| `{option.name}` " in prose(DOCS / "reference" / "reports.md")


def test_every_built_in_metric_is_documented():
    """A table headed `fairness/` lists its metrics without that prefix."""
    documented = set()
    for page in (DOCS / "reference" / "metrics.md", DOCS / "privacy.md"):
        for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.M):
            head, *cells = (row.split("|")[1].strip(" ") for row in table.splitlines())
            prefix = head.strip("`") if head.endswith("/`") else ""
            names = re.findall(r"`([^`]+)`", " ".join(cells))
            documented |= {prefix + name.removesuffix("/GROUP") for name in names}
    assert not {metric.name for metric in BUILT_IN} - documented


def test_every_block_is_of_a_kind_that_is_tested():
    for page in PAGES:
        for kind, text in FENCE.findall(page.read_text()):
            assert kind in ("bash", "python", "yaml", "latex", "text"), page.name
            assert kind == "bash" or not re.search(r"^(python|make|fl-dp) ", text, re.M), page.name


@pytest.mark.slow
def test_the_tutorial_runs_and_prints_what_it_shows():
    printed = ""
    for _, (program, *arguments) in commands([TUTORIAL]):
        assert program == "python"
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    shown = "".join(text for _, text in blocks("text", [TUTORIAL])).splitlines()
    for line in shown:
        if not re.search(r"\d\.\d{3}|seeds", line):  # the table's columns are shortened
            assert line in printed

    def aucs(lines):
        head = next(n for n, line in enumerate(lines) if line.startswith("epsilon"))
        column = lines[head].replace("ε spent", "spent").split().index("AUC")
        return [float(line.split()[column].split("±")[0]) for line in lines[head + 1 : head + 4]]

    assert aucs(shown) == pytest.approx(aucs(printed.splitlines()), abs=0.005)
    page = re.sub(r"<[^>]+>", "", Path("reports/fl_dp/index.html").read_text())
    quoted = re.search(r"^> (.*)", prose(TUTORIAL), re.M)[1]
    assert re.sub(r"[-−\d\s]", "", quoted) in re.sub(r"[-−\d\s]", "", page)
    assert "ε = 1 and δ = 1e-05" in Path("model/privacy.md").read_text()


class ParsedError(Exception):
    """Stops a subcommand once its own parser has accepted the arguments."""


@pytest.fixture
def command_line(monkeypatch):
    """Runs the real entry point in this process, and returns its exit status."""
    yield partial(in_process, monkeypatch)
    sys.modules.pop("my_parts", None)


def save_named_blocks(page):
    """A block that starts with a comment such as `# my_parts.py` is that file."""
    for _, text in FENCE.findall(page.read_text()):
        if named := re.match(r"# (\S+\.(?:py|yaml))\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text)


def check_sweep(arguments, command_line, capsys):
    Path("examples").symlink_to(ROOT / "examples")
    if any(each.startswith("experiment=") for each in arguments):
        kept = (each for each in arguments if not each.startswith("seed="))
        arguments = [*kept, "seed=0", "algorithm=fedavg"]  # a whole preset is slow to plan
    status = command_line(*arguments, "--dry-run")
    said = capsys.readouterr()
    if "hydra/sweeper=optuna" in arguments:  # it plans its jobs, and then refuses a dry run
        assert "a sweeper that optimises needs results" in said.err
    else:
        assert status == 0 and "nothing was run" in said.out, said.err


def check_subcommand(arguments, command_line, monkeypatch):
    def stopping(parse):
        def parse_and_stop(*given):
            raise ParsedError(parse(*given))

        return parse_and_stop

    for name in ("parse_args", "parse_intermixed_args"):
        parse = getattr(argparse.ArgumentParser, name)
        monkeypatch.setattr(argparse.ArgumentParser, name, stopping(parse))
    with pytest.raises(ParsedError):
        command_line(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "words"), cases(commands([p for p in PAGES if p != TUTORIAL])))
def test_a_command_is_accepted(page, words, command_line, monkeypatch, capsys):
    makefile = (ROOT / "Makefile").read_text()
    match words:
        case ["python", "-m", "fl_dp", first, *rest] if first in SUBCOMMANDS:
            check_subcommand([first, *rest], command_line, monkeypatch)
        case ["python", "-m", "fl_dp", *arguments]:
            save_named_blocks(page)
            check_sweep(arguments, command_line, capsys)
        case ["make", target, *variables]:
            assert re.search(rf"^{target}:.*## ", makefile, re.M)
            # Make hands its variables on to the command, as that command's environment.
            read = makefile + "".join(map(Path.read_text, (ROOT / "benchmarks").glob("*.py")))
            names = (each.partition("=")[0] for each in variables)
            assert all(f"$({name})" in read or f'environ["{name}"]' in read for name in names)
        case ["pip", "install", wanted]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert re.fullmatch(r"\.\[(\w+)\]", wanted)[1] in project["optional-dependencies"]
        case ["mlflow", "server", *arguments]:
            import_module("mlflow.cli").server.make_context("server", arguments)
        case ["dask", ("scheduler" | "worker") as role, *arguments]:
            import_module(f"distributed.cli.dask_{role}").main.make_context(role, arguments)
        case ["export", assignment]:
            name, _, address = assignment.partition("=")
            monkeypatch.setenv(name, address)
            assert import_module("fl_dp.tracking.store").Store.at(None).shown == address
        case ["python" | "Rscript", script, *arguments] if script.startswith("model/"):
            source = (ROOT / "fl_dp" / "exporting" / Path(script).name).read_text()
            assert all(f'"{word}"' in source for word in arguments if word.startswith("--"))
        case [script, *_] if script.endswith(".sh"):
            assert os.access(ROOT / script, os.X_OK)
            subprocess.run(["bash", "-n", ROOT / script], check=True)
        case _:
            pytest.fail(f"Teach this test to check: {shlex.join(words)}")


def test_every_make_target_and_benchmark_in_the_text_exists():
    text = "".join(map(prose, PAGES))
    targets = re.findall(r"^([\w-]+):.*## ", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)
    for name in re.findall(r"python -m benchmarks\.(\w+)", text):
        assert (ROOT / "benchmarks" / f"{name}.py").exists()


@pytest.mark.parametrize(("page", "text"), cases(blocks("python")))
def test_a_python_block_uses_names_that_exist(page, text):
    """Blocks that define classes are run. The others need data, so their names are looked up."""
    tree = ast.parse(text)
    if any(isinstance(node, ast.ClassDef) for node in tree.body):
        given = {"dataclass": dataclasses.dataclass, "replace": dataclasses.replace}
        exec(text, vars(extend) | given | {"__name__": __name__})
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", name := ast.unparse(node)):
            first, *rest = name.split(".")
            if module := {"fl_dp": fl_dp, "np": np}.get(first):
                reduce(getattr, rest, module)


def is_a_partys_file(text):
    return bool(re.search(r"^authority:", text, re.M))


@pytest.mark.parametrize("text", [text for _, text in blocks("yaml") if is_a_partys_file(text)])
def test_a_file_of_a_site_or_a_coordinator_is_read(text):
    from fl_dp.network.endpoint import CoordinatorFile
    from fl_dp.network.files import SiteFile

    for name in re.findall(r"\w+\.(?:pem|csv)", text):
        Path(name).touch()
    Path("party.yaml").write_text(text)
    (CoordinatorFile if "sites" in yaml.safe_load(text) else SiteFile).read(Path("party.yaml"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "text"), cases(block for block in blocks("yaml") if not is_a_partys_file(block[1]))
)
def test_a_yaml_block_is_planned(page, text, command_line, capsys):
    if text.startswith("# @package"):
        Path("conf/experiment").mkdir(parents=True)
        Path("conf/experiment/own.yaml").write_text(text)
        arguments = ["--config-dir", "conf", "experiment=own"]
    elif option := re.match(r"# conf/(\w+)/(\w+)\.yaml", text):
        save_named_blocks(page)
        arguments = ["--config-dir", "conf", f"{option[1]}={option[2]}"]
    else:
        Path("study.yaml").write_text(text)
        arguments = ["study.yaml"]
    check_sweep(arguments, command_line, capsys)
