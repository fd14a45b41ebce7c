"""Errors and dry runs speak of a job in the user's own words, and claim nothing unknown."""

from dataclasses import dataclass

import pytest

import fl_dp
from fl_dp.extend import Algorithm, Need
from tests.processes import in_process


@dataclass(frozen=True)
class ByGroups(Algorithm):
    needs = (Need.GROUPS,)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algorithm=mr_mtl trust=secure_sum", "^algorithm=mr_mtl: it needs"),
        ("algorithm=mr_mtl mechanism=client_level", "^algorithm=mr_mtl: mechanism=client_level"),
        ("mechanism=output_paper", "^mechanism=output_paper: it needs a convex loss"),
        ("algorithm=finetune trust=secure_sum", "Or set algorithm.noise=false"),
    ],
)
def test_an_error_calls_a_part_as_it_was_typed(line, message):
    with pytest.raises(fl_dp.FlDpError, match=message):
        fl_dp.run(*line.split(), dry_run=True)


def test_finetuning_without_noise_does_go_with_a_secure_sum():
    settings = "algorithm=finetune", "algorithm.noise=false", "trust=secure_sum"
    assert len(fl_dp.run(*settings, dry_run=True)) == 1


@pytest.mark.slow
def test_so_does_an_error_that_only_the_table_shows(small):
    target = f"algorithm._target_={__name__}.ByGroups"
    with pytest.raises(fl_dp.FlDpError, match=f"^{target}: it needs groups"):
        fl_dp.run(*small, "dataset.protected=null", target)


def test_a_dry_run_does_not_count_clients_that_the_table_names(small, monkeypatch, capsys):
    by_site = *small, "partition=column", "partition.column=site"
    in_process(monkeypatch, *by_site, "baselines=true", "--dry-run")
    lines = capsys.readouterr().out.splitlines()[:-1]
    assert all(("nodes=(from the data)" in line) == ("=column" in line) for line in lines)
    assert any("nodes=1 " in line for line in lines)
    in_process(monkeypatch, *by_site, "--cfg", "job", "-p", "nodes")
    assert capsys.readouterr().out == "(from the data)\n"
    assert fl_dp.run(*by_site, dry_run=True)["nodes"].item() is None
    assert fl_dp.run(*small, "partition=group", dry_run=True)["nodes"].item() == 3
