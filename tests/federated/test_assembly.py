from dataclasses import dataclass, replace

import pytest

from fl_dp.errors import FlDpError
from fl_dp.extend import Algorithm, DpSgd, Gaussian, Need, PrivacyMechanism
from fl_dp.federated.run import Run
from fl_dp.methods.fairfed import Outcomes
from tests.builders import job, synthetic


@dataclass(frozen=True)
class Setting(Algorithm):
    changes: dict

    def configure(self, parts):
        return replace(parts, **self.changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"solver": print}, "past the mechanism's noise"),
        ({"row_release": print}, "past the mechanism's noise"),
        ({"query": Outcomes(0)}, "take 0 of the budget"),
        ({"query": Outcomes(-1)}, "take -1 of the budget"),
    ],
)
def test_an_algorithm_cannot_read_rows_for_free_in_a_private_job(changes, message):
    plain = job(algorithm=Setting("size", changes), mechanism=PrivacyMechanism())
    assert plain.assembly.guarantee == "none"
    with pytest.raises(FlDpError, match=message):
        job(algorithm=Setting("size", changes))


def test_a_mechanism_can_neither_claim_noise_without_a_part_for_it_nor_add_a_free_statistic():
    class Idle(PrivacyMechanism):
        guarantee, reads = "proved", ("epsilon", "delta")

        def cost(self, job, schedule, classes):
            return Gaussian()

    class Asking(DpSgd):
        def protect(self, parts, job):
            return replace(parts, query=Outcomes(0.1))

    with pytest.raises(FlDpError, match="none of its parts can add noise"):
        job(mechanism=Idle())
    with pytest.raises(FlDpError, match=r"Asking\.protect changes the statistics"):
        job(mechanism=Asking())


def test_what_a_part_needs_is_refused_where_it_is_lacking():
    class Patient(Algorithm):
        needs = (Need.ROUNDS,)

    job(algorithm=Patient("size"), rounds=2)
    with pytest.raises(FlDpError, match="algorithm=patient: it needs at least 2 rounds"):
        job(algorithm=Patient("size"), rounds=1)


def test_a_variant_of_dpsgd_may_give_its_solver_any_name():
    class Solving(DpSgd):
        def protect(self, parts, job):
            return replace(parts, solver=self.solve)

        def solve(self, rows, start, client, streams):
            return start

    assert job(mechanism=Solving()).assembly.parts.solver


def test_a_job_is_assembled_once_and_again_only_where_its_plan_changes_a_setting():
    calls = []

    class Counting(Algorithm):
        def configure(self, parts):
            calls.append(self)
            return parts

    settings = job(algorithm=Counting("size"), nodes=7)
    assert settings.assembly is settings.assembly and not settings.server_adds_noise
    assert len(calls) == 1
    Run(settings, synthetic())
    assert len(calls) == 2
