"""The names of runs, and the user's own labels."""

import pytest

import fl_dp
from fl_dp.config.jobs.names import varied
from fl_dp.config.jobs.short_names import short_names
from fl_dp.identity import digest
from tests.config.test_sweep import plan
from tests.processes import in_process


def names(line):
    setups = plan(line)
    jobs = {digest(place): setup for place, setup in enumerate(setups)}
    return list(short_names(jobs, varied(setups)).values())


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["amiri2022", "mitigations", "pustozerova2023 dataset=loan"])
def test_the_start_of_a_name_tells_a_presets_runs_apart(preset):
    named = names(f"experiment={preset} seed=0,1")
    assert len({name[:22] for name in named}) == len(named)
    if preset == "amiri2022":
        assert "ε=1 α=0.1 n=15 s0" in named and not any("#" in name for name in named)


def test_settings_that_follow_from_others_go_last():
    named = names("dataset=stroke epsilon=1,10 rounds=10 seed=0,1 baselines=true")
    assert len({name[:22] for name in named}) == len(named)
    assert not any("#" in name for name in named)


def test_where_settings_cannot_tell_runs_apart_in_time_the_id_does():
    named = names("training.lr=0.123456789,0.2 training.l2=0.000123456,0.000123457")
    assert [name.startswith("#") for name in named] == [True, True, False, False]
    assert len({name[:22] for name in named}) == 4


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tracking.run_name=pilot", ["pilot"]),
        ("+tracking.run_name=pilot epsilon=1,2", ["pilot ε=1", "pilot ε=2"]),
        ("tracking.run_name=eps${epsilon} epsilon=1,2", ["eps1", "eps2"]),
        (f"tracking.run_name={'x' * 22} seed=0,1", [f"s0 {'x' * 22}", f"s1 {'x' * 22}"]),
    ],
)
def test_a_name_of_the_users(line, expected):
    assert names(line) == expected


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("tracking.tags.privacy.guarantee=proved", "Dots are for fl_dp's own"),
        ("tracking.tags.format=2", "my_format"),
        ("tracking.tags.seed=2", "my_seed"),
        ("tracking.tags.accuracy=1", "my_accuracy"),
        ("tracking.tags.note=a,b", "quote text that has commas"),
        ("tracking.tags.note=[a]", "tracking.tags"),
    ],
)
def test_a_tag_that_would_mislead_is_refused(line, reason):
    with pytest.raises(fl_dp.FlDpError, match=reason):
        plan(line)


@pytest.mark.slow
def test_a_second_sweeps_names_say_how_it_differs_from_the_first(small):
    def sweep(*settings):
        return fl_dp.sweep(*small, "seed=0,1", *settings, n_jobs=1)["name"].tolist()

    assert sweep("algorithm=fedprox") == ["s0", "s1"]
    assert sweep() == ["s0 fedavg", "s1 fedavg"]
    assert sweep("algorithm=fedprox", "epsilon=3") == ["ε=3 s0 fedprox", "ε=3 s1 fedprox"]


@pytest.mark.slow
def test_labels_reach_new_and_finished_runs_and_make_no_other_job(small, monkeypatch):
    typed = "tracking.tags.owner=ann", "+tracking.tags.try=1", "tracking.run_name=pilot"
    assert in_process(monkeypatch, *small, *typed) == 0
    first = fl_dp.load_results().iloc[0]
    assert first[["name", "owner", "try"]].tolist() == ["pilot", "ann", "1"]
    second = fl_dp.run(*small, tracking={"tags": {"try": 2}, "run_name": "final"}).iloc[0]
    assert second[["name", "owner", "try"]].tolist() == ["final", "ann", "2"]
    assert first["run_id"] == second["run_id"] == fl_dp.run(*small)["run_id"].item()
