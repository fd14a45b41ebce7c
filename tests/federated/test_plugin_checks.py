"""Honest mistakes in a plug-in are named, and never leave a plain method to run in its place."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import fl_dp
from fl_dp.errors import FlDpError
from fl_dp.extend import (
    Algorithm,
    ClientOptimizer,
    ClipRule,
    Correlation,
    DpSgd,
    Postprocessor,
    ServerOptimizer,
)
from tests.builders import job, synthetic, trained


class Rule(DpSgd, ClipRule):
    def protect(self, parts, job):
        return replace(parts, clip_rule=self)


class Optimizer(Algorithm, ClientOptimizer):
    def configure(self, parts):
        return replace(parts, client_optimizer=self)


class Sender(Algorithm, Postprocessor):
    def configure(self, parts):
        return replace(parts, postprocessors=(self,))


def subclass(*bases, **members):
    return type("Mine", bases, members)


def with_part(base, **members):
    if issubclass(base, Correlation):
        return {"mechanism": subclass(DpSgd, correlation=subclass(base, **members)())()}
    if issubclass(base, Algorithm):
        return {"algorithm": subclass(base, **members)("size")}
    return {"mechanism": subclass(base, **members)()}


@pytest.mark.parametrize(
    ("base", "typed", "meant"),
    [
        (Rule, "weights", "weight"),
        (Rule, "counts", "count"),
        (DpSgd, "corelation", "correlation"),
        (Correlation, "gaussian", "gaussians"),
        (Optimizer, "aply", "apply"),
        (Sender, "byte", "bytes"),
        (Algorithm, "configur", "configure"),
    ],
)
def test_a_misspelt_member_is_refused(base, typed, meant):
    with pytest.raises(FlDpError, match=rf"Mine\.{typed}\b.*'{meant}'"):
        job(**with_part(base, **{typed: lambda self: None}))


def test_settings_and_helpers_may_have_names_like_those_of_members():
    @dataclass(frozen=True)
    class Helped(Rule):
        counts: int = 2

        def updated(self, norm):
            return 1 / norm

        def weight(self, norm, step, memory):
            return self.updated(norm)

        def weights(self):
            return "beside the member that it resembles"

    assert job(mechanism=Helped()).assembly.parts.clip_rule == Helped()


@pytest.mark.parametrize(
    ("bases", "advice"),
    [
        ((DpSgd, ClipRule), "`protect`.*clip_rule=self"),
        ((Algorithm, ClientOptimizer), "`configure`.*client_optimizer=self"),
        ((Algorithm, Postprocessor), "`configure`.*postprocessors="),
        ((Algorithm, ServerOptimizer), "`configure`.*server_optimizer=self"),
    ],
)
def test_a_part_that_is_never_put_in_the_round_is_refused(bases, advice):
    with pytest.raises(FlDpError, match=advice):
        job(**with_part(subclass(*bases)))


def test_a_class_in_place_of_a_correlation_is_refused():
    with pytest.raises(FlDpError, match=r"Mine\.correlation must be an instance"):
        job(**with_part(DpSgd, correlation=Correlation))


def test_a_postprocessor_in_place_of_a_tuple_is_refused():
    bare = with_part(Sender, configure=lambda self, parts: replace(parts, postprocessors=self))
    with pytest.raises(FlDpError, match="must be a tuple"):
        job(**bare)


def test_a_correlation_must_return_a_dict():
    with pytest.raises(FlDpError, match=r"Mine\.gaussians\(0\) returned \[1\.0\]"):
        trained(synthetic(), job(**with_part(Correlation, gaussians=lambda self, step: [1.0])))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"bytes": lambda self, sent, round: np.ones(5)}, "Mine.bytes returned (5,)"),
        ({"metrics": lambda self, memory: {"wide": np.ones(5)}}, "'wide' has the shape (5,)"),
    ],
)
def test_a_size_or_a_metric_of_the_wrong_shape_fails_its_job(members, message):
    assert message in trained(synthetic(), job(**with_part(Sender, **members))).failure


@dataclass(frozen=True)
class FailsToStart(Sender):
    def init(self, weights):
        return {"error": np.zeros(len(weights))}


def test_an_error_before_the_first_round_names_its_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf" / "algorithm").mkdir(parents=True)
    (tmp_path / "conf/algorithm/fails.yaml").write_text(f"_target_: {__name__}.FailsToStart")
    settings = "algorithm=fails", "dataset.train_rows=500", "nodes=2", "rounds=1"
    with pytest.raises(FlDpError, match=r"has no len.*in init at test_plugin_checks\.py:\d+"):
        fl_dp.run(*settings, config_dir="conf")
