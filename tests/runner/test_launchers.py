import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from filelock import Timeout
from threadpoolctl import ThreadpoolController

import fl_dp
from fl_dp.engines import select, verdicts
from fl_dp.engines.select import Request
from fl_dp.federated import rounds
from fl_dp.models.dense import Mlp
from fl_dp.runner import dispatch, worker
from fl_dp.runner.packing import make_packs
from fl_dp.runner.recorder import Recorder
from fl_dp.runner.spec import JobSpec
from tests.builders import job
from tests.processes import command, free_port, listening, started, wait_until
from tests.runner.stalling import TARGET


def losses(*settings):
    return fl_dp.load_results(*settings).sort_values(["epsilon", "seed"])["loss"].tolist()


def task(job, seconds=0.0):
    return JobSpec(
        "",
        "",
        "",
        job,
        "data",
        {},
        {},
        "",
        {},
        None,
        Request.of(job.model.build(6, 2), job.engine, job.device, job.training.batch_size == 1),
        seconds,
    )


def test_a_cpu_packs_what_shares_its_draws_and_a_gpu_what_shares_a_model():
    jobs = [job(e, seed=s, nodes=n) for e in (1, 2, 3) for s in (0, 1) for n in (2, 3)]
    tasks = [task(each) for each in [*jobs, job(model=Mlp((4,))), job(engine="opacus")]]

    def sizes(*arguments):
        packs = make_packs(tasks, *arguments)
        assert sorted(map(id, sum(packs, ()))) == sorted(map(id, tasks))
        return sorted(map(len, packs))

    assert sizes(lambda _: False, 2, 0) == [1, 1, 3, 3, 3, 3]
    assert sizes(lambda _: False, 64, 0) == [1] * 14
    assert sizes(lambda _: True, 2, 1) == [1, 1, 12]
    assert sizes(lambda _: True, 2, 4) == [1, 1, 6, 6]


def test_each_gpu_gets_one_queue(monkeypatch):
    monkeypatch.setattr(select, "gpus", lambda: ("cuda:0", "cuda:1"))
    monkeypatch.setattr(verdicts, "on_gpu", lambda *_: verdicts.Verdict("", 1.0))
    jobs = [*[job(device="auto")] * 4, job(device="auto", batch_size=1), job()]
    queues = dispatch.queues([[task(each)] for each in jobs])
    devices = [[placement.device for placement in queue.values()] for queue in queues]
    assert devices == [["cuda:0"] * 2, ["cuda:1"] * 2, ["cpu"], ["cpu"]]


@pytest.mark.parametrize(("seconds", "packs"), [(1, 1), (60, 2)])
def test_only_a_long_sweep_is_split_among_workers(seconds, packs):
    assert len(dispatch.Cores(2).group([task(job(e), seconds) for e in (1, 2, 3)])) == packs


def test_a_pack_is_stored_under_its_lock_while_the_next_one_trains(small, monkeypatch):
    finish, train, second_pack_trains = Recorder.finish, rounds.train, threading.Event()
    seeds, seen = [], []

    def noted_train(runs, engine):
        seeds.append(runs[0].job.seed)
        if len(seeds) == 2:
            second_pack_trains.set()
        return train(runs, engine)

    def late_finish(recorder, *arguments):
        seen.append(second_pack_trains.wait(30))
        with pytest.raises(Timeout):
            worker.lock_of(recorder.spec).acquire(blocking=False)
        finish(recorder, *arguments)

    monkeypatch.setattr(rounds, "train", noted_train)
    monkeypatch.setattr(Recorder, "finish", late_finish)
    results = fl_dp.sweep(*small, "seed=0,1", "forecast=false")
    assert seen == [True, True] and results["status"].tolist() == ["FINISHED"] * 2


def test_a_job_is_stored_on_one_thread_of_blas_as_it_is_trained(small, monkeypatch):
    finish, blas, seen = Recorder.finish, ThreadpoolController().select(user_api="blas"), set()

    def noted_finish(*arguments):
        finish(*arguments)
        seen.update(library["num_threads"] for library in blas.info())

    monkeypatch.setattr(Recorder, "finish", noted_finish)
    with blas.limit(limits=2):
        fl_dp.sweep(*small, "forecast=false")
    assert seen == {1}


@pytest.mark.slow
def test_workers_give_the_results_of_threads(small, monkeypatch):
    fl_dp.sweep(*small, "epsilon=1,10", "tracking.experiment=threads", n_jobs=2)
    monkeypatch.setattr(dispatch, "_LIGHT_SECONDS", 0)
    monkeypatch.setattr(worker, "_Session", None)  # so that this process cannot train
    fl_dp.sweep(*small, "epsilon=1,10", n_jobs=2)
    assert losses() == losses("threads")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "submitit_local"])
def test_other_launchers_give_the_same_results(small, launcher):
    fl_dp.sweep(*small, "epsilon=1,10", "tracking.experiment=packed", n_jobs=1)
    done = command("-m", *small, "epsilon=1,10", f"hydra/launcher={launcher}")
    (warning,) = done.stderr.splitlines()
    assert done.returncode == 0 and "held-out rows" in warning
    assert losses() == losses("packed")


@pytest.mark.slow
def test_a_task_that_is_killed_stops_the_sweep_plainly_and_the_same_command_goes_on(small):
    settings = *small, TARGET, "hydra/launcher=submitit_local"
    Path("stall").touch()
    with ThreadPoolExecutor() as threads:
        sweep = threads.submit(command, *settings)
        try:
            (stalled,) = wait_until(lambda: list(Path().glob("stalled-*")))
            os.kill(int(stalled.name.removeprefix("stalled-")), signal.SIGKILL)
        finally:
            Path("stall").unlink()
    done = sweep.result()
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "Run the same command to go on" in done.stderr
    (killed,) = fl_dp.load_results()["run_id"]
    assert command(*settings).returncode == 0
    assert fl_dp.load_results()[["run_id", "status"]].to_numpy().tolist() == [[killed, "FINISHED"]]


@pytest.mark.slow
def test_on_dask_with_a_tracking_server_every_job_finishes_once_though_a_worker_dies(small):
    settings = *small, TARGET, "epsilon=1,10", "seed=0,1"
    fl_dp.sweep(*settings, "tracking.experiment=here", n_jobs=1)
    ports = free_port(), free_port()
    uri, scheduler = f"tracking.uri=http://127.0.0.1:{ports[0]}", f"tcp://127.0.0.1:{ports[1]}"
    local = "--host", "127.0.0.1"
    Path("stall").touch()
    with ExitStack() as stack:

        def start(*arguments, **environment):
            return stack.enter_context(started(*arguments, **environment))

        store = "--backend-store-uri", "sqlite:///mlflow.db", "--workers", 1
        start(
            "mlflow",
            "server",
            *local,
            "--port",
            ports[0],
            *store,
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        )
        quiet = "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        start("dask", "scheduler", *local, "--port", ports[1], *quiet)
        for _ in range(2):
            start("dask", "worker", scheduler, *local, "--nthreads", 1, "--no-nanny", *quiet)
        for port in ports:
            listening(port)
        launcher = "hydra/launcher=dask", f"hydra.launcher.scheduler={scheduler}"
        sweep = start("fl_dp", "-m", *settings, uri, *launcher)
        stalled = wait_until(lambda: list(Path().glob("stalled-*")))
        os.kill(int(stalled[0].name.removeprefix("stalled-")), signal.SIGKILL)
        Path("stall").unlink()
        assert sweep.wait(180) == 0
        results = fl_dp.load_results(uri)
        assert list(results["status"]) == ["FINISHED"] * 4
        assert losses(uri) == losses("here")
        assert fl_dp.load_model(results.iloc[0]).classes == ("no", "yes")
