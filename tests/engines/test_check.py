"""The check of an engine, and the choice that rests on it."""

import math
from dataclasses import replace

import pytest
import torch

from fl_dp.engines import check, select, verdicts
from fl_dp.engines.cpu.engine import CpuLanes
from fl_dp.engines.select import Placement, Request, placements
from fl_dp.engines.verdicts import Verdict
from fl_dp.errors import FallbackWarning, FlDpError
from fl_dp.models.custom import Custom
from fl_dp.models.dense import Network
from tests.builders import job, synthetic, trained
from tests.engines.engines import HAS_GPU
from tests.processes import command

pytestmark = pytest.mark.usefixtures("empty_cache")


def faulty(change):
    class Faulty(CpuLanes):
        def train(self, lanes):
            return super().train([change(lane) for lane in lanes])

    return Faulty


def scheduled(**changes):
    return faulty(lambda lane: replace(lane, schedule=replace(lane.schedule, **changes)))


def seeded(lane):
    return replace(lane, streams=replace(lane.streams, seed=int(lane.streams.seed)))


class Repeating(CpuLanes):
    """Every step draws what the first did."""

    def train(self, lanes):
        once = super().train([replace(x, schedule=replace(x.schedule, steps=1)) for x in lanes])
        return once * [[lane.schedule.steps] for lane in lanes]


@pytest.mark.parametrize(
    ("engine", "part", "cause"),
    [
        (scheduled(noise_multiplier=1.17), check._planned_noise, "0.[89]. times the planned"),
        (faulty(seeded), check._planned_noise, "not fresh"),
        (Repeating, check._planned_noise, "not fresh"),
        (scheduled(clip_norm=0.5005), check._bounded_row, "1.001.. clip norms"),
        (scheduled(clip_norm=math.inf), check._bounded_row, "clip norms"),
    ],
)
def test_each_part_of_the_check_catches_its_fault(engine, part, cause):
    data = check._synthetic(check._MLP.sizes[0], 2)
    part(CpuLanes(data, check._MLP), check._MLP)
    with pytest.raises(check.CheckFailed, match=cause):
        part(engine(data, check._MLP), check._MLP)


@pytest.mark.slow
def test_the_verdict_names_a_difference_from_opacus_or_an_error():
    forgetful = faulty(lambda lane: replace(lane, step=replace(lane.step, proximal=0.0)))
    assert "weights differ from Opacus's" in check.check(forgetful).failure
    assert "weights differ from Opacus's" in check.check(faulty(seeded)).failure
    undrifting = faulty(lambda lane: replace(lane, drift=None))
    assert "weights differ from Opacus's" in check.check(undrifting).failure
    assert check.check(faulty(lambda lane: 1 / 0)).failure == "ZeroDivisionError: division by zero"


@pytest.mark.slow
def test_the_command_checks_and_times_every_engine():
    done = command("check")
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith(("cpu", "cuda"))]
    assert done.returncode == 0, done.stdout
    assert [row[1] for row in rows] == ["lanes", "tensor", "modules", "opacus"] * (
        1 + torch.cuda.device_count()
    )
    assert all(int(row[2].replace(",", "")) > 0 and row[3] == "passed" for row in rows)


@pytest.mark.slow
def test_a_check_that_crashes_is_a_verdict(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('no such library')")
    monkeypatch.syspath_prepend(tmp_path)
    assert verdicts.run_check("lanes", "cpu") == ("it crashed with status 1. no such library", 0)


@pytest.fixture
def machine(monkeypatch):
    """Two GPUs of different models. `results` decides their checks, and `ran` lists those run."""

    class Machine:
        results, ran = {"lanes": Verdict("", 9.0), "tensor": Verdict("", 5.0)}, []

    def run_check(engine, device):
        Machine.ran.append((engine, device))
        return Machine.results.get((engine, device)) or Machine.results[engine]

    monkeypatch.setattr(select, "gpus", lambda: ("cuda:0", "cuda:1"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"model of {device}")
    monkeypatch.setattr(verdicts, "run_check", run_check)
    return Machine


def placed(device="auto", engine="auto", sizes=(74, 64, 32, 2), sequential=False):
    placements.cache_clear()
    found = placements(Request.of(Network(sizes), engine, device, sequential))
    return [" ".join(placement) for placement in found]


def test_auto_takes_the_fastest_that_passed_and_checks_each_gpu_and_version_once(
    machine, monkeypatch
):
    machine.results["tensor", "cuda:1"] = Verdict("", 20.0)
    assert placed() == placed() == ["lanes cuda:0", "tensor cuda:1"]
    assert len(machine.ran) == 4
    monkeypatch.setattr(verdicts, "_versions", lambda: ["a later PyTorch"])
    assert (
        placed(sizes=(74, 512, 2)) == placed(engine="tensor") == ["tensor cuda:0", "tensor cuda:1"]
    )
    assert placed("cpu") == placed(sequential=True) == ["lanes cpu"]
    assert len(machine.ran) == 6
    assert placed("cuda", sequential=True)[0] == "lanes cuda:0"


def test_a_failure_warns_with_its_cause_and_cuda_never_takes_the_cpu(machine):
    machine.results["lanes"] = Verdict("its noise is 0.50 times the planned size")
    machine.results["tensor", "cuda:0"] = Verdict("no kernel image")
    with pytest.warns(FallbackWarning, match="0.50 times.*no kernel image.*tensor on cuda:1"):
        assert placed() == placed("cuda") == ["tensor cuda:1"]
    machine.results["tensor"] = Verdict("no kernel image")
    verdicts.on_gpu("tensor", "cuda:1", again=True)
    with pytest.warns(FallbackWarning, match="Using engine=lanes on cpu"):
        assert placed() == ["lanes cpu"]
    with pytest.raises(FlDpError, match=r"device=cuda: .*no kernel image"):
        placed("cuda")


def test_a_gpu_that_was_full_is_checked_again(machine):
    machine.results["lanes"] = Verdict("OutOfMemoryError: CUDA out of memory.")
    assert verdicts.on_gpu("lanes", "cuda:0").failure
    machine.results["lanes"] = Verdict("", 9.0)
    assert verdicts.on_gpu("lanes", "cuda:0") == ("", 9.0)


@pytest.mark.skipif(HAS_GPU, reason="the GPU works")
def test_a_gpu_that_pytorch_cannot_use_is_named_and_spares_work_on_the_cpu(monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", too_old)
    monkeypatch.setattr(select, "gpus", lambda: ("cuda:0",))
    with pytest.warns(FallbackWarning, match="driver on your system is too old"):
        assert placed() == ["lanes cpu"]
    own = trained(
        synthetic(), job(model=Custom(torch.nn.Linear, {})), on=Placement("opacus", "cpu")
    )
    assert own.rounds_done == 2
