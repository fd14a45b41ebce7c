"""The check of an engine, and the choice that rests on it."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from fl_dp.data.encoding.sparse import SparseRows
from fl_dp.engines import check, select, verdicts
from fl_dp.engines.cpu.engine import CpuLanes
from fl_dp.engines.lane import FUSED_LOSSES
from fl_dp.engines.paths import problems_for
from fl_dp.engines.select import Placement, Request, make_engine, placements
from fl_dp.engines.tensor.draws import HostDraws
from fl_dp.engines.verdicts import Verdict
from fl_dp.errors import FallbackWarning, FlDpError
from fl_dp.models.custom import Custom
from fl_dp.models.dense import Network
from fl_dp.models.losses import CROSS_ENTROPY, HAZARD, HINGE, SQUARED_ERROR
from tests.builders import job, synthetic, trained
from tests.engines.engines import HAS_GPU, NEEDS_INTERPRETER, marked
from tests.processes import command
from tests.simulated_gpu import SimulatedGpu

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
        (
            scheduled(noise_multiplier=1.17),
            check.require_planned_noise,
            "0.[89]. times the planned",
        ),
        (faulty(seeded), check.require_planned_noise, "not fresh"),
        (Repeating, check.require_planned_noise, "not fresh"),
        (scheduled(clip_norm=0.5005), check.require_bounded_row, "1.001.. clip norms"),
        (scheduled(clip_norm=math.inf), check.require_bounded_row, "clip norms"),
    ],
)
def test_each_part_of_the_check_catches_its_fault(engine, part, cause):
    data = check.rows_with_a_huge_one()
    part(CpuLanes(data, check.MLP), check.MLP)
    with pytest.raises(check.CheckFailed, match=cause):
        part(engine(data, check.MLP), check.MLP)


def honest(data, model, name="lanes"):
    return make_engine(Placement(name, "cpu"), data, model)


def in_calls(fault):
    """An engine that changes each lane by `fault(lane, all the lanes of its call)`."""

    def make(data, model):
        engine = honest(data, model)
        train = engine.train
        engine.train = lambda lanes: train([fault(lane, lanes) for lane in lanes])
        return engine

    return make


def in_lanes(fault, only=lambda lane: True):
    return in_calls(lambda lane, _: fault(lane) if only(lane) else lane)


def in_steps(**changes):
    return in_lanes(lambda lane: replace(lane, step=replace(lane.step, **changes)))


def in_rows(fault):
    return lambda data, model: honest(replace(data, train=fault(data.train)), model)


def in_results(method, fault=lambda result: result * 1.01, only=lambda *_, **__: True, on="lanes"):
    """An engine whose `method` is off, if `only(data, model, its keywords)` holds."""

    def make(data, model):
        engine = honest(data, model, on)
        right = getattr(engine, method)

        def wrong(*arguments, **keywords):
            result = right(*arguments, **keywords)
            return fault(result) if only(data, model, **keywords) else result

        setattr(engine, method, wrong)
        return engine

    return make


def in_models(only, on="lanes"):
    return in_results("train", only=lambda _, model: only(model), on=on)


def in_sparse_rows(on="lanes"):
    return in_results(
        "train", only=lambda data, _: isinstance(data.train.features, SparseRows), on=on
    )


def faster(lane):
    return replace(lane, step=replace(lane.step, lr=1.01 * lane.step.lr))


def in_kernel(secret, drifts, moments):
    """A fault in just one of the kernels that a GPU compiles for the options of a call."""

    def fault(lane, call):
        in_use = any(x.drift is not None for x in call), any(x.step.has_memory for x in call)
        return faster(lane) if (lane.secret, *in_use) == (secret, drifts, moments) else lane

    return in_calls(fault)


def unsigned(lane):
    sizes = tuple(tuple(map(abs, pair)) for pair in lane.step.group_weights)
    return replace(lane, step=replace(lane.step, group_weights=sizes))


def made_finite(rows):
    return replace(rows, features=np.nan_to_num(np.asarray(rows.features), posinf=1.0))


FAULTS = {
    "for an MLP, with seeded draws": in_models(lambda model: model.loss == CROSS_ENTROPY),
    "for an SVM": in_models(lambda model: model.loss == HINGE),
    "for regression": in_models(lambda model: model.loss == SQUARED_ERROR),
    "for survival": in_models(lambda model: model.loss == HAZARD),
    "with tanh": in_models(lambda model: getattr(model, "tanh", False)),
    "wide linear": in_models(lambda model: model.sizes[-1] > 64),
    "too deep": in_models(lambda model: len(model.sizes) > 4),
    "plain stack": in_models(lambda model: not isinstance(model, Network)),
    "on sparse rows": in_sparse_rows(),
    "with secret draws": in_lanes(seeded),
    "several tiles": in_lanes(faster, only=lambda lane: lane.schedule.batch_size > 64),
    "an empty batch": in_lanes(faster, only=lambda lane: lane.schedule.batch_size < 0.01),
    "with no clipping": in_lanes(faster, only=lambda lane: lane.schedule.clip_norm == math.inf),
    "one row at a time": in_lanes(faster, only=lambda lane: lane.schedule.in_order),
    "with decay": in_steps(l2=0.0),
    "proximal term": in_steps(proximal=0.0),
    "class weights": in_steps(class_weights=None),
    "with weights by group": in_steps(group_weights=()),
    "by group": in_lanes(unsigned),
    "automatic clipping": in_steps(automatic_clipping=False),
    "with Adam,": in_steps(adam=False),
    "with momentum": in_steps(momentum=0.0),
    "with a drift,": in_lanes(lambda lane: replace(lane, drift=None)),
    "seeded draws": in_kernel(secret=False, drifts=False, moments=False),
    "secret draws": in_kernel(secret=True, drifts=False, moments=False),
    "a drift,": in_kernel(secret=False, drifts=True, moments=False),
    "a drift and secret": in_kernel(secret=True, drifts=True, moments=False),
    "Adam,": in_kernel(secret=False, drifts=False, moments=True),
    "Adam and secret": in_kernel(secret=True, drifts=False, moments=True),
    "momentum and a drift": in_kernel(secret=False, drifts=True, moments=True),
    "MLP, with secret": in_kernel(secret=True, drifts=True, moments=True),
    "with blank rows": in_rows(lambda rows: replace(rows, blank=None)),
    "rows that overflow,": in_rows(made_finite),
    "do not diverge": in_results("train", fault=np.nan_to_num),
    "canaries": in_rows(lambda rows: replace(rows, canaries=0)),
    "held out scores": in_results("scores", only=lambda *_, held_out: held_out),
    "training scores": in_results("scores", only=lambda *_, held_out: not held_out),
    "gradient norms": in_results("gradient_norms"),
    "ZeroDivisionError: division by zero": in_lanes(lambda lane: 1 / 0),
}
MODULE_FAULTS = {
    "a module,": in_models(lambda model: model.loss == CROSS_ENTROPY, on="modules"),
    "regression": in_models(lambda model: model.loss == SQUARED_ERROR, on="modules"),
    "survival": in_models(lambda model: model.loss == HAZARD, on="modules"),
    "sparse rows": in_sparse_rows(on="modules"),
    "gradient norms": in_results("gradient_norms", on="modules"),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", FAULTS)
def test_a_fault_in_any_one_path_fails_the_check_which_names_the_path(path):
    assert path in check.check(FAULTS[path], "lanes").failure


@pytest.mark.slow
@pytest.mark.parametrize("path", MODULE_FAULTS)
def test_so_does_a_fault_in_any_path_of_a_users_module(path):
    assert path in check.check(MODULE_FAULTS[path], "modules").failure


@pytest.mark.slow
def test_so_does_a_fault_in_dropout(monkeypatch):
    assert problems_for("modules")[-1].expected  # worked out before the fault is planted
    masks = HostDraws.masks
    monkeypatch.setattr(
        HostDraws, "masks", lambda *given: [m[:, ::-1].copy() for m in masks(*given)]
    )
    assert "dropout" in check.check(partial(honest, name="modules"), "modules").failure


def test_the_check_has_a_problem_for_each_loss_of_the_fused_kernels():
    assert {problem.model.loss for problem in problems_for("lanes")} == set(FUSED_LOSSES)


@marked(NEEDS_INTERPRETER)
@pytest.mark.filterwarnings(
    "ignore::RuntimeWarning"
)  # the interpreter's, of the rows that overflow
@pytest.mark.parametrize(
    ("name", "fused"), [("lanes", True), ("tensor", False), ("modules", False)]
)
def test_the_gpus_engines_take_every_path_rightly_on_a_simulated_device(monkeypatch, name, fused):
    for problem in problems_for(name):
        assert problem.expected  # worked out on the CPU, outside the simulation
        with monkeypatch.context() as patch, SimulatedGpu().install(patch) as gpu:
            engine = make_engine(Placement(name, "meta"), problem.data, problem.model)
            check.require_same_results(engine, problem)
        assert bool(gpu.fused) == (fused and "too deep" not in problem.name)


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
    monkeypatch.setattr(verdicts, "version", lambda package: f"a later {package}")
    assert (
        placed(sizes=(74, 512, 2)) == placed(engine="tensor") == ["tensor cuda:0", "tensor cuda:1"]
    )
    assert placed("cpu") == placed(sequential=True) == ["lanes cpu"]
    assert len(machine.ran) == 6
    assert placed("cuda", sequential=True)[0] == "lanes cuda:0"


@pytest.mark.parametrize("file", ["engines/check.py", "engines/paths.py", "models/losses.py"])
def test_a_verdict_of_another_version_of_the_code_does_not_count(machine, monkeypatch, file):
    read_text = Path.read_text

    def earlier(path, *arguments, **keywords):
        return "an earlier version" if path.match(file) else read_text(path, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", earlier)
        assert not verdicts.on_gpu("lanes", "cuda:0").failure
    machine.results["lanes"] = Verdict("its weights for survival differ")
    assert verdicts.on_gpu("lanes", "cuda:0").failure == "its weights for survival differ"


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
