"""Whole sweeps on a simulated GPU, and on a real one where there is one."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fl_dp
from fl_dp.arrays import upload
from fl_dp.data.partitions import Dirichlet
from fl_dp.engines import select, verdicts
from fl_dp.federated import rounds
from fl_dp.methods.client_level import ClientLevel
from fl_dp.methods.fairfed import FairFed
from fl_dp.models.dense import Network
from fl_dp.runner import clusters, worker
from fl_dp.runner.spec import Pack
from tests.builders import EQUAL, job, started, synthetic, trained
from tests.engines.engines import NEEDS_GPU, NEEDS_INTERPRETER, marked
from tests.federated.example_methods import GlobalAdapt, LowPass, TopK
from tests.simulated_gpu import DEVICE, SimulatedGpu

VARIETY = [
    "model=mlp model.hidden=[8,4] epsilon=1,10,100 decision=f1,argmax "
    "dataset.validation_fraction=0.2",
    "algorithm=fairfed,fedadam,local training.average=0.7 local_metrics=true audit=membership",
    "mechanism=client_level,output_paper algorithm=fedavgm epsilon=1e4 model=svm",
    "audit=canary audit.canaries=100",
    "audit=canary audit.canaries=100 trust=secure_sum",
    "algorithm=mr_mtl,finetune,fedavg dataset.folds=3",
    "trust=secure_sum,server constraint=none,parity nodes=5",
    "partition=column partition.column=site algorithm=fedavg,local",
    "algorithm=scaffold,reweigh,fairfed constraint=odds privacy.clipping=adaptive epsilon=100 "
    "algorithm.participation=0.5",
    "mechanism=dpsgd,client_level privacy.clipping=automatic,adaptive training.optimizer=adam "
    "model=mlp model.hidden=[4] model.activation=tanh epsilon=1e4",
]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(worker, "SYNC_SECONDS", np.inf)
    with SimulatedGpu().install(monkeypatch) as simulated:
        yield simulated


def on_both(settings, engine):
    """The GPU's results, once they have been found to be the CPU's."""
    found = fl_dp.sweep(*settings, device="cuda", engine=engine, n_jobs=1)
    expected = fl_dp.sweep(*settings, "tracking.experiment=cpu", device="cpu", n_jobs=1)
    assert set(found["status"]) == {"FINISHED"}, found["failure"].tolist()
    assert set(found["engine"]) == {engine} and "cpu" not in set(found["device"])
    numbers = expected.filter(
        regex="^(loss|roc_auc|brier|mse|c_index|decision/|accuracy|privacy/|local/|clients/|audit/|constraint/|noise/|training/)"
    )
    np.testing.assert_allclose(found[list(numbers)], numbers, rtol=1e-3)
    return found


@marked(NEEDS_INTERPRETER)
def test_the_simulated_gpu_refuses_mixed_devices_and_counts_waits(gpu):
    there = upload(np.arange(4.0), DEVICE)
    for mixing in (there.add_, there.__matmul__, there.copy_):
        with pytest.raises(RuntimeError, match="two devices"):
            mixing(torch.ones(4, dtype=torch.float64))
    assert (there * 2).sum().cpu() == 12 and gpu.syncs == 1
    there[there > 1], torch.bincount(there.long()), torch.ones(1).to(DEVICE), bool(there[0])
    assert gpu.syncs == 5


@marked(NEEDS_INTERPRETER)
@pytest.mark.parametrize("engine", ["lanes", "tensor"])
@pytest.mark.parametrize("line", VARIETY)
def test_a_sweep_stays_on_the_device_and_waits_once_a_round(small, gpu, line, engine):
    on_both([*small, "nodes=2", "dataset.train_rows=120", *line.split()], engine)
    shadowed = 3 if "audit=membership" in line else 0  # jobs whose reference models train too
    checked = "output_paper" in line  # its first models are seen to have noise before they leave
    assert gpu.syncs == 3 + 2 + shadowed + checked  # 2 are for the first and the last checkpoint
    finetuned = 4 * 8 * ("finetune" in line)  # rounds of their own, for the run and its folds
    assert gpu.fused == (3 * (1 + shadowed) + finetuned if engine == "lanes" else 0)


@marked(NEEDS_INTERPRETER)
@pytest.mark.parametrize("engine", ["lanes", "tensor"])
@pytest.mark.parametrize("event", [None, "hired"], ids=["regression", "survival"])
def test_other_tasks_stay_on_the_device_too(small, gpu, event, engine):
    on_both([*small, {"dataset.target": "age", "dataset.event": event}], engine)
    assert gpu.syncs == 3 + 2
    assert gpu.fused == (3 if engine == "lanes" else 0)


@marked(NEEDS_INTERPRETER)
def test_the_fused_rounds_launches_do_not_grow_with_clients_or_steps(gpu):
    def launches(**changes):
        before, pack = gpu.launches, started(synthetic(60), job(**changes), on=("lanes", "meta"))
        list(rounds.train(pack, pack[0].engine))
        return gpu.launches - before

    assert launches(nodes=1, batch_size=60) == launches(nodes=4, batch_size=8) < 450


@marked(NEEDS_INTERPRETER)
@pytest.mark.parametrize("algorithm", [LowPass("size", 0.8), TopK("size", 0.3)])
def test_parts_with_memory_stay_on_the_device(gpu, algorithm):
    settings = job(mechanism=GlobalAdapt(3.0, 1.0, 0.1, 0.2), algorithm=algorithm)
    found, expected = (
        trained(synthetic(60), settings, on=("tensor", at)) for at in ("meta", "cpu")
    )
    assert not found.failure
    assert found.state.history[-1] == pytest.approx(
        expected.state.history[-1], rel=1e-3, nan_ok=True
    )


@marked(NEEDS_INTERPRETER)
def test_clients_that_come_and_go_need_few_graphs(gpu):
    changes = {"mechanism": ClientLevel(0.5), "algorithm": EQUAL, "partition": Dirichlet(0.5)}
    settings = job(rounds=20, nodes=10, batch_size=64, **changes)
    pack = started(synthetic(), settings, on=("tensor", "meta"))
    list(rounds.train(pack, pack[0].engine))
    assert pack[0].rounds_done == 20 and 1 <= gpu.captures <= 4


@marked(NEEDS_INTERPRETER)
@pytest.mark.parametrize(
    "line",
    ["mechanism=output", "decision=odds dataset.validation_fraction=0.4"],
    ids=["solver", "thresholds"],
)
def test_parts_that_work_on_the_host_run_beside_a_gpu(small, gpu, line):
    on_both([*small, "rounds=2", "dataset.train_rows=120", *line.split()], "tensor")


def pack_for(device):
    request = select.Request.of(Network((6, 2)), "auto", device, sequential=False)
    return Pack((SimpleNamespace(request=request),), None, Path("progress"))


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(select, "gpus", lambda: ("cuda:0", "cuda:1"))
    monkeypatch.setattr(verdicts, "on_gpu", lambda *_: verdicts.Verdict("", 1.0))


def test_each_pack_of_a_host_gets_a_gpu_of_its_own_or_waits(two_gpus, monkeypatch):
    running, pairs = [], threading.Barrier(2)

    def run_pack(pack):
        running.append(device := pack.placement.device)
        pairs.wait(20)  # both GPUs are in use at once
        time.sleep(0.1)
        assert running.count(device) == 1
        running.remove(device)
        return device

    monkeypatch.setattr(clusters, "run_pack", run_pack)
    with ThreadPoolExecutor(4) as pool:
        devices = list(pool.map(clusters.run_on_a_free_gpu, 4 * [pack_for("cuda")]))
    assert sorted(devices) == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]


def test_a_pack_that_fails_frees_its_gpu_and_one_for_the_cpu_takes_none(two_gpus, monkeypatch):
    monkeypatch.setattr(clusters, "run_pack", lambda pack: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        clusters.run_on_a_free_gpu(pack_for("cuda"))
    monkeypatch.setattr(clusters, "run_pack", lambda pack: pack.placement)
    assert clusters.run_on_a_free_gpu(pack_for("cuda")).device == "cuda:0"
    assert clusters.run_on_a_free_gpu(pack_for("cpu")) is None


@marked(NEEDS_INTERPRETER)
def test_dasks_threads_take_turns_on_one_gpu(monkeypatch, tmp_path):
    dask, distributed = map(pytest.importorskip, ("dask", "distributed"))
    events = []

    def run_pack(pack):
        events.append("began")
        with gpu:
            run = trained(synthetic(60), job(), on=pack.placement)
        events.append("ended")
        return pack.placement, run.rounds_done

    gpu = SimulatedGpu().install(monkeypatch)
    monkeypatch.setattr(clusters, "run_pack", run_pack)
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    threads = {"n_workers": 1, "threads_per_worker": 2, "processes": False}
    with (
        dask.config.set(temporary_directory=str(tmp_path)),
        distributed.LocalCluster(**local, **threads) as cluster,
    ):
        found = clusters.Dask(cluster.scheduler_address).run([pack_for("cuda") for _ in range(2)])
    assert found == 2 * [(("lanes", "meta"), 2)] and events == 2 * ["began", "ended"]


@marked(NEEDS_GPU)
@pytest.mark.parametrize("engine", ["lanes", "tensor", "opacus"])
@pytest.mark.parametrize("line", VARIETY)
def test_a_real_gpu_gives_the_results_of_the_cpu(small, line, engine, monkeypatch):
    monkeypatch.setattr(verdicts, "on_gpu", lambda name, _: verdicts.Verdict("", -len(name)))
    on_both([*small, *line.split()], engine)


@marked(NEEDS_GPU)
@pytest.mark.parametrize("engine", ["lanes", "tensor"])
def test_a_real_gpu_is_waited_for_once_a_round(engine):
    jobs = job(rounds=5), job(rounds=5, algorithm=FairFed("size", 0.1, 0.1))
    pack = started(synthetic(), *jobs, on=(engine, "cuda"))
    progress = rounds.train(pack, pack[0].engine)
    next(progress)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            list(progress)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 4
