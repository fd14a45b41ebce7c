"""A step's own parts and postprocessors with memory, held to a slow loop in NumPy."""

import inspect
import math
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from fl_dp import extend
from fl_dp.arrays import fetch
from fl_dp.engines.draws import batch_of, noise_of
from fl_dp.engines.lane import train_with_memory
from fl_dp.engines.paths import mixed_module
from fl_dp.engines.running_parts import COUNTS_STREAM
from fl_dp.engines.select import Placement, Request, make_engine
from fl_dp.engines.step_parts import CLIP_RULE, StepParts
from fl_dp.errors import FallbackWarning, FlDpError
from fl_dp.extend import (
    Algorithm,
    ClientLevel,
    ClientOptimizer,
    ClipRule,
    Controller,
    DpSgd,
    Output,
    SecureSum,
)
from fl_dp.federated import rounds
from fl_dp.federated.run import Run
from fl_dp.federated.server import State
from fl_dp.federated.training import Training
from fl_dp.methods.fedprox import FedProx
from fl_dp.methods.personal import Finetune
from fl_dp.models.custom import Custom
from fl_dp.models.dense import Network
from fl_dp.network.wire import RefusalError
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.streams import Streams
from tests.builders import budget, job, lane, start_of, started, synthetic, trained
from tests.federated.example_methods import PLUGINS, GlobalAdapt, LowPass, TopK
from tests.network.sites import settings_of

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
            count_noise = streams.generator(COUNTS_STREAM).standard_normal(lane.schedule.steps)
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


@pytest.mark.parametrize("factory", [mixed_module, torch.nn.Linear])
def test_a_users_module_runs_them_as_opacus_does(factory):
    settings = job(model=Custom(factory, {}), mechanism=ADAPT, algorithm=FILTER)
    expected = trained(DATA, settings, on=("opacus", "cpu"))
    request = Request.of(expected.architecture, "auto", "cpu", False, has_step_parts=True)
    assert request.cpu_engine == "modules"
    found = trained(DATA, settings, on=("modules", "cpu"))
    assert not found.failure
    np.testing.assert_allclose(found.state.weights, expected.state.weights, atol=5e-5)


@dataclass(frozen=True)
class Rule(DpSgd, ClipRule):
    """A rule made of two functions of the norm and the memory. It keeps its last counts."""

    weigh: object = lambda norm, memory: 1.0
    tally: object = lambda norm, memory: norm > 0
    count_share: float = 0.5

    def protect(self, parts, job):
        return replace(parts, clip_rule=self)

    def init(self, clip_norm):
        return {"counts": 0, "other": 1}

    def weight(self, norm, step, memory):
        return self.weigh(norm, memory)

    def count(self, norm, step, memory):
        return self.tally(norm, memory)

    def update(self, counts, step, memory):
        return memory | {"counts": counts.sum()}


def one_step(rule, rows, engine="tensor"):
    """The sum of gradients and the memory after a step without noise, on all of these rows."""
    network = Network((6, 2))
    engine, start = make_engine(Placement(engine, "cpu"), DATA, network), start_of(network)
    memory = {CLIP_RULE: {"counts": torch.zeros(()), "other": torch.ones(())}}
    work = lane(engine.put(start), rows, rate=1.0, steps=1, clip=0.5, lr=float(len(rows)))
    (model,), (after,) = train_with_memory(
        engine, [replace(work, parts=StepParts(rule), memory=memory)]
    )
    return start - model.numpy(), {name: float(value) for name, value in after[CLIP_RULE].items()}


@pytest.mark.parametrize("engine", ["tensor", "opacus"])
@pytest.mark.parametrize(
    ("value", "length"), [(1e30, 0.5), (math.inf, 0.5), (math.nan, 0), (-1e30, 0), (0, 0)]
)
def test_whatever_a_rule_returns_a_row_adds_at_most_the_clip_norm(value, length, engine):
    total, _ = one_step(Rule(lambda norm, memory: value), [3], engine)
    assert np.linalg.norm(total) == pytest.approx(length, abs=1e-5)


@pytest.mark.parametrize(
    ("vector", "added"), [([30.0, 40.0], 1.4), ([0.3, 0.4], 0.7), ([math.nan, 1], 0), ([1e30], 0)]
)
def test_a_rows_counts_are_clipped_and_the_padding_adds_none(vector, added):
    rule = Rule(tally=lambda norm, memory: torch.tensor(vector))
    assert one_step(rule, range(5))[1]["counts"] == pytest.approx(5 * added)


def test_a_rule_that_looks_at_the_whole_batch_sees_one_row():
    rule = Rule(lambda norm, memory: 0.2 / norm.max(), lambda norm, memory: norm.mean() / 9)
    total, memory = one_step(rule, range(6))
    alone = [one_step(rule, [row]) for row in range(6)]
    np.testing.assert_allclose(total, sum(part for part, _ in alone), atol=1e-6)
    assert memory["counts"] == pytest.approx(sum(kept["counts"] for _, kept in alone))


def looked_up(norm, memory):
    place = norm.div_(1.5).long()  # in place, which the other rows' second try must not see
    return torch.tensor([0.5])[place] * norm.mul_(1.5)  # which fails from a norm of 1.5


def zero_beyond(norm, memory):
    return 0.5 * norm * (norm < 1.5)


@pytest.mark.parametrize("engine", ["tensor", "opacus"])
@pytest.mark.parametrize("failing", ["weigh", "tally"])
def test_a_row_for_which_a_rule_fails_adds_zero_and_stops_nothing(failing, engine):
    sound = Rule(zero_beyond, zero_beyond)
    with pytest.warns(FallbackWarning, match="fails for some rows") as warned:
        found = trained(
            DATA, job(mechanism=replace(sound, **{failing: looked_up})), on=(engine, "cpu")
        )
    expected = trained(DATA, job(mechanism=sound), on=(engine, "cpu"))
    assert not found.failure and "index" not in str(warned[0].message)
    np.testing.assert_allclose(found.state.weights, expected.state.weights, atol=1e-5)
    counts = (run.state.memory[CLIP_RULE]["counts"] for run in (found, expected))
    np.testing.assert_allclose(*counts, atol=1e-5)


def test_what_a_rule_writes_to_its_memory_beside_a_row_is_lost():
    def weigh(norm, memory):
        memory["other"] += 1
        memory["counts"] = norm
        return 1.0

    assert one_step(Rule(weigh), range(4))[1] == {"counts": 4, "other": 1}


def test_the_counts_do_not_share_their_noise_with_a_query():
    class Nothing(Controller):
        setting, budget_share = ("mechanism", "counts"), 0.1
        key = "counts"

        def answer(self, rows):
            return 0.0 * rows.labels.sum()[None]

        def update(self, answers, memory):
            return {"unit noise": answers.values[:, 0] / answers.noise}

    @dataclass(frozen=True)
    class Both(Rule):
        def controllers(self, privacy):
            return (Nothing(),)

    settings = job(mechanism=Both(tally=lambda norm, memory: 0), batch_size=1000)
    run = trained(DATA, settings, on=TENSOR)
    sigma = run.clients[0].schedule.noise_multiplier / math.sqrt(0.5)
    of_rule = run.state.memory[CLIP_RULE]["counts"].numpy() / sigma
    assert abs(of_rule - run.state.memory["counts"]["unit noise"]).max() > 0.1


def test_a_rule_costs_what_dp_sgd_costs_and_without_dp_it_is_plain_sgd():
    with_rule, plain = trained(DATA, job(mechanism=ADAPT), job(), on=TENSOR)
    assert with_rule.plan.ledger.entries == plain.plan.ledger.entries
    assert not job(math.inf, mechanism=ADAPT).assembly.parts.of_a_step.are_set


@dataclass(frozen=True)
class Counting(Algorithm, ClientOptimizer):
    def configure(self, parts):
        return replace(parts, client_optimizer=self)

    def init(self, weights):
        return {"taken": 0, "number": 0}

    def apply(self, gradient, step, memory):
        return gradient, {"taken": memory["taken"] + 1, "number": step.number}


def test_a_client_keeps_its_memory_through_the_rounds_that_it_sits_out():
    run = trained(DATA, job(algorithm=Counting("size", participation=0.4), rounds=4), on=TENSOR)
    steps = [client.ledger.training.steps for client in run.plan.clients]
    memory = fetch(run.state.memory["client optimizer"])
    assert memory["taken"].tolist() == steps == (memory["number"] + 1).tolist()


def test_finetuning_goes_on_with_the_rule_and_its_memory():
    personal = Finetune("size", rounds=1, lr=0.3, noise=True)
    run = trained(DATA, job(mechanism=ADAPT, algorithm=personal), on=TENSOR)
    assert not run.failure and run.state.memory["finetuning"]["models"].isfinite().all()


def test_under_a_secure_sum_the_clients_are_one_client_with_all_their_noise():
    shared = SecureSum(colluders=1, dropouts=0, steps=None)
    settings = job(rounds=3, mechanism=ADAPT, algorithm=FILTER, trust=shared)
    (run,) = started(DATA, settings, on=TENSOR)
    (client,) = run.clients
    sigma = client.ledger.training.noise_multiplier
    assert client.schedule.noise_multiplier == pytest.approx(sigma * math.sqrt(3 / 2))
    weights, _, _ = slow_loop(run)
    np.testing.assert_allclose(finished(run).state.weights, weights, atol=5e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mechanism": replace(ADAPT, count_share=1.0)}, "`count_share` above 0 and below 1"),
        ({"mechanism": replace(ADAPT, bands=4)}, "independent from step to step"),
        (
            {"mechanism": ADAPT, "privacy": replace(budget(), clipping="automatic")},
            "weights the rows in its place",
        ),
        ({"algorithm": FILTER, "training": Training(0.1, 16, 1, 0, momentum=0.5)}, "plain SGD"),
        ({"algorithm": FILTER, "mechanism": Output(1, 0.5, 0.1)}, "local steps"),
        ({"algorithm": LowPass("equal", 0.5), "mechanism": ClientLevel(0.5)}, "mechanism=dpsgd"),
        ({"algorithm": TopK("equal", 0.5), "mechanism": ClientLevel(0.5)}, "mechanism=dpsgd"),
        (
            {"algorithm": TOP, "trust": SecureSum(colluders=1, dropouts=0, steps=4)},
            "each client's own message",
        ),
    ],
)
def test_parts_that_do_not_fit_the_job_are_refused_before_training(changes, message):
    with pytest.raises(FlDpError, match=message):
        job(**changes)


def test_real_sites_refuse_a_built_in_method_that_needs_their_memory(monkeypatch):
    monkeypatch.setattr(FedProx, "configure", lambda _, parts: FILTER.configure(parts))
    with pytest.raises(RefusalError, match="keeps no memory"):
        settings_of({"algorithm": "fedprox"})


@dataclass(frozen=True)
class Returning(Counting):
    result: object = None

    def apply(self, gradient, step, memory):
        return self.result(gradient, memory)


class Branching(DpSgd, ClipRule):
    def protect(self, parts, job):
        return replace(parts, clip_rule=self)

    def weight(self, norm, step, memory):
        return 1 if norm > 1 else 2


@dataclass(frozen=True)
class Forgetful(TopK):
    def apply(self, models, round, memory):
        return models, {"error": memory["error"][0]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mechanism": Rule(lambda norm, memory: 1 if norm > 1 else 2)}, "such as torch.where"),
        ({"mechanism": Branching()}, "such as torch.where"),
        ({"mechanism": Rule(lambda norm, memory: np.exp(norm))}, "such as torch.where"),
        ({"mechanism": Rule(lambda norm, memory: norm[None])}, "(1,), and not one number"),
        ({"algorithm": Returning("size", lambda g, memory: g)}, "a direction of (weights,)"),
        ({"algorithm": Returning("size", lambda g, memory: (g, {}))}, "names and shapes"),
        ({"algorithm": Forgetful("size", 0.1)}, "Forgetful.apply must return memory"),
    ],
)
def test_a_mistake_in_a_part_fails_its_job_with_advice(changes, message):
    assert message in trained(DATA, job(**changes), on=TENSOR).failure


REFERENCE = (PLUGINS.parents[1] / "docs" / "reference" / "parts.md").read_text()


def test_the_documented_signatures_are_those_of_the_code():
    signatures = re.findall(r"`([A-Z]\w+)\.(\w+)\(([\w, ]*)\)`", REFERENCE)
    assert len(signatures) > 45
    for owner, method, names in signatures:
        parameters = inspect.signature(getattr(getattr(extend, owner), method)).parameters
        assert ", ".join(list(parameters)[1:]) == names, (owner, method)


@pytest.mark.parametrize("name", ["Signs", "ByMeanNorm", "Smoothed"])
def test_the_parts_in_the_reference_learn(name):
    blocks = re.findall(r"```python\n(.*?)```", REFERENCE, re.S)
    names = vars(extend) | {"dataclass": dataclass, "replace": replace, "__name__": __name__}
    exec(next(block for block in blocks if f"class {name}(" in block), names)
    part = (
        {"mechanism": names[name]()} if name == "ByMeanNorm" else {"algorithm": names[name]("size")}
    )
    assert trained(DATA, job(rounds=4, **part), on=TENSOR).state.history[-1]["roc_auc"] > 0.85
