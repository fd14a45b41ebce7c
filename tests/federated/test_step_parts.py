"""A step's own parts and postprocessors with memory, held to a slow loop in NumPy."""

import math
from dataclasses import replace

import numpy as np
import pytest

from fl_dp.arrays import fetch
from fl_dp.engines.draws import batch_of, noise_of
from fl_dp.engines.select import Request
from fl_dp.federated import rounds
from fl_dp.federated.run import Run
from fl_dp.federated.server import State
from fl_dp.models.dense import Network
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.streams import Streams
from tests.builders import job, started, synthetic, trained
from tests.federated.example_methods import GlobalAdapt, LowPass, TopK

DATA = synthetic(rows=290)  # of which the three clients take 7, 7 and 6 steps
TENSOR = "tensor", "cpu"
ADAPT = GlobalAdapt(bound=3.0, tolerance=0.8, bound_lr=0.2, count_share=0.3)
FILTER, TOP = LowPass("size", feedback=0.8), TopK("size", share=0.3)
METHODS = {
    "rule": {"mechanism": ADAPT},
    "optimiser": {"algorithm": FILTER},
    "postprocessor": {"algorithm": TOP},
    "rule and optimiser": {"mechanism": ADAPT, "algorithm": FILTER},
}


def slow_loop(run):
    """Train a logistic model by the papers' formulas, one row at a time, on the engines' draws."""
    settings, weights = run.job, fetch(run.state.weights).astype(float)
    clip, lr, l2 = settings.privacy.clip_norm, settings.training.lr, settings.training.l2
    adapts, clients = isinstance(settings.mechanism, GlobalAdapt), list(run.clients)
    bounds, errors = [3.0] * len(clients), np.zeros((len(clients), len(weights)))
    inputs, outputs, gains = ([[] for _ in clients] for _ in range(3))
    for number in range(1, settings.rounds + 1):
        updates = []
        for c, client in enumerate(clients):
            streams, local = Streams(0, c, number), weights.copy()
            lane = client.lane(None, run.broadcast().steering, streams, None)
            sigma, size = lane.schedule.noise_multiplier, lane.schedule.batch_size
            count_noise = streams.generator("counts").standard_normal(lane.schedule.steps)
            for step in range(lane.schedule.steps):
                total, count = np.zeros_like(local), 0
                for row in batch_of(lane, step):
                    x = np.append(DATA.train.features[row], 1)
                    odds = np.exp(local.reshape(2, -1) @ x)
                    slope = odds / odds.sum() - np.eye(2)[DATA.train.labels[row]]
                    gradient = np.outer(slope, x).ravel()
                    norm = np.linalg.norm(gradient)
                    total += gradient * clip / max(norm, bounds[c] if adapts else clip)
                    count += norm > 0.8 * bounds[c]
                noise = sigma * clip * noise_of(lane, step, len(local))
                direction = (total + noise / math.sqrt(0.7 if adapts else 1)) / size
                if adapts:
                    count += count_noise[step] * sigma / math.sqrt(0.3)
                    bounds[c] *= math.exp(count / size - 0.2)
                if isinstance(settings.algorithm, LowPass):
                    inputs[c].append(direction)
                    outputs[c].append(0.8 * sum(outputs[c][-1:]) + 0.1 * sum(inputs[c][-2:]))
                    gains[c].append(0.8 * sum(gains[c][-1:]) + 0.1 * len(inputs[c][-2:]))
                    direction = outputs[c][-1] / gains[c][-1]
                local -= lr * (direction + l2 * local)
            update = local - weights
            if isinstance(settings.algorithm, TopK):
                wanted, update = update + errors[c], np.zeros_like(update)
                largest = np.argsort(-abs(wanted))[:4]
                update[largest] = wanted[largest]
                errors[c] = wanted - update
            updates.append(update)
        weights = weights + np.average(updates, axis=0, weights=[c.size for c in clients])
    return weights, np.mean(bounds), np.linalg.norm(errors, axis=1).mean()


def finished(run):
    list(rounds.train([run], run.engine))
    assert not run.failure
    return run


@pytest.mark.parametrize("engine", ["tensor", "opacus"])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_what_a_slow_loop_gives(method, engine):
    (run,) = started(DATA, job(rounds=3, **METHODS[method]), on=(engine, "cpu"))
    weights, bound, error = slow_loop(run)
    logged = finished(run).state.history[-1]
    np.testing.assert_allclose(fetch(run.state.weights), weights, atol=5e-5)
    if "rule" in method:
        assert logged["training/bound"] == pytest.approx(bound, rel=1e-4)
    if method == "postprocessor":
        assert logged["communication/error_norm"] == pytest.approx(error, rel=1e-4)


def test_a_postprocessor_stays_on_the_fused_kernels_and_logs_the_bytes_that_it_sends():
    (run,) = started(DATA, job(rounds=3, algorithm=TOP))
    weights, _, _ = slow_loop(run)
    np.testing.assert_allclose(finished(run).state.weights, weights, atol=5e-5)
    # In each round, three clients get 14 weights, and send 4 values with their indices.
    assert run.state.history[-1]["communication/bytes"] == 3 * 3 * (14 * 4 + 4 * 8)


def test_jobs_with_different_parts_share_a_pack_and_give_what_they_give_alone():
    jobs = [job(), job(mechanism=ADAPT), job(2.0, mechanism=ADAPT), job(algorithm=FILTER)]
    jobs += [job(mechanism=replace(ADAPT, bound=1.0)), job(algorithm=TOP)]
    for run, settings in zip(trained(DATA, *jobs, on=TENSOR), jobs, strict=True):
        alone = trained(DATA, settings, on=TENSOR)
        np.testing.assert_allclose(run.state.weights, alone.state.weights, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_run_resumes_exactly_from_its_checkpoint(method, tmp_path):
    settings = job(rounds=3, **METHODS[method])
    (whole,) = started(DATA, settings, on=TENSOR)
    progress = rounds.train([whole], whole.engine)
    next(progress)
    weights, memory = fetch([whole.state.weights, whole.whole_memory])
    state = State(0, weights, memory, whole.state.history, whole.state.times)
    Checkpoint("attempt", [], state).save(tmp_path / "saved.npz")
    list(progress)
    resumed = Run(settings, DATA, Checkpoint.load(tmp_path / "saved.npz").state)
    resumed.move_to(whole.engine)
    np.testing.assert_array_equal(finished(resumed).state.weights, whole.state.weights)
    assert resumed.state.history == whole.state.history


def test_a_job_with_step_parts_gets_the_tensor_engine_and_the_fused_kernels_refuse_it():
    request = Request.of(Network((6, 2)), "auto", "auto", False, has_step_parts=True)
    assert request == (("tensor",), "tensor", "auto")
    assert "use engine=auto" in trained(DATA, job(mechanism=ADAPT)).failure
