from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pytest

import fl_dp
from fl_dp.extend import Algorithm, Evaluator, Metric, Partition
from fl_dp.federated.job import Job
from fl_dp.methods.convex import ConvexMechanism
from fl_dp.methods.output import Output


def ids(*settings):
    return fl_dp.sweep(*settings, n_jobs=1)["run_id"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", ["input", "objective"])
def test_a_setting_that_only_the_algorithm_reads_makes_another_job(small, mechanism):
    line = *small, f"mechanism={mechanism}", "privacy.composition=tight,basic", "calibration=none"
    assert len(set(ids(*line, "algorithm=fairfed"))) == 2
    assert len(ids(*line)) == 1


@pytest.mark.slow
def test_where_a_job_runs_and_a_setting_at_its_neutral_value_make_no_other_job(small):
    first = ids(*small, "device=auto,cpu", "engine=auto,lanes")
    assert len(first) == 1 and first == ids(*small, "training.average=0.25")
    assert first != ids(*small, "training.average=0.5")
    neutral = ids(*small, "training.average=0", "privacy.budgets={}", "dataset.schema=held_out")
    assert neutral == ids(*small, "training.average=0") != first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrected", "reruns"), [(Output, [0, 1]), (ConvexMechanism, [0, 1]), (Job, [1, 1])]
)
def test_a_new_revision_reruns_the_jobs_that_use_the_part(small, monkeypatch, corrected, reruns):
    before = ids(*small, "mechanism=dpsgd,output")
    monkeypatch.setattr(corrected, "revision", 2)
    after = ids(*small, "mechanism=dpsgd,output")
    assert [old != new for old, new in zip(before, after, strict=True)] == reruns


@dataclass(frozen=True)
class One(Algorithm):
    pass


@dataclass(frozen=True)
class Another(Algorithm):
    pass


@pytest.mark.slow
def test_two_classes_with_the_same_settings_and_file_are_two_jobs(small):
    assert len(set(ids(*small, {"algorithm._target_": [One, Another]}))) == 2
    clipping = "mechanism=none", "mechanism._target_=fl_dp.methods.dpsgd.ClipOnly"
    assert ids(*small, *clipping) != ids(*small, "mechanism=none")


class Misses(Metric):
    revision: ClassVar = 1

    def value(self, rows):
        return rows.weights @ (rows.labels != rows.predictions)


@dataclass(frozen=True)
class WithMisses(Evaluator):
    declared = (Misses("misses", "wrong predictions", better="lower"),)


@pytest.mark.slow
def test_a_change_in_a_users_metric_reruns_its_jobs(small, monkeypatch):
    before = ids(*small, {"metrics._target_": WithMisses})
    assert ids(*small, {"metrics._target_": WithMisses}) == before
    monkeypatch.setattr(Misses, "revision", 2)
    assert ids(*small, {"metrics._target_": WithMisses}) != before


@dataclass(frozen=True)
class Silent(Partition):
    clients: int = field(repr=False)

    def count(self, data, nodes):
        return self.clients

    def owners(self, data, nodes, generator):
        return np.arange(len(data.train)) % nodes


@pytest.mark.slow
def test_parts_that_print_alike_are_not_taken_for_each_other(small):
    results = fl_dp.sweep(*small, partition={"_target_": Silent, "clients": [2, 5]}, n_jobs=1)
    assert results["nodes"].tolist() == [2, 5]


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "mechanism=dpsgd epsilon=inf algorithm=fairfed",
        "mechanism=client_level epsilon=inf",
        "mechanism=input epsilon=inf",
        "mechanism=output",
        "mechanism=objective",
    ],
)
def test_settings_that_change_nothing_make_one_job_and_really_change_nothing(small, capsys, line):
    other = {"training.lr": 0.01, "training.batch_size": 7, "training.local_epochs": 2}
    if "inf" in line:
        other = {"privacy.clip_norm": 0.01, "privacy.delta": 0.01, "privacy.accountant": "rdp"}
    first = fl_dp.run(*small, *line.split()).iloc[0]
    assert fl_dp.run(*small, *line.split(), other)["run_id"].item() == first["run_id"]
    afresh = fl_dp.run(*small, *line.split(), other, "tracking.experiment=afresh").iloc[0]
    assert afresh["loss"] == first["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("epsilon=inf privacy.clip_norm=1,2", "privacy.clip_norm"),
        ("partition=column partition.column=site nodes=4,5", "nodes"),
    ],
)
def test_jobs_that_are_run_as_one_are_announced(small, capsys, line, key):
    assert len(ids(*small, *line.split())) == 1
    assert f"differ only in {key} are alike" in capsys.readouterr().out
