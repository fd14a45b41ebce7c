"""Small synthetic data and jobs for the tests."""

import math

import numpy as np
import pandas as pd

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.schedule import Schedule
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.partitions import Iid
from fl_dp.engines.lane import ClientStep, Lane
from fl_dp.engines.select import Placement, make_engine
from fl_dp.federated import rounds
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.audit import Audit
from fl_dp.federated.job import Job
from fl_dp.federated.run import Run
from fl_dp.federated.training import Training
from fl_dp.methods.dpsgd import DpSgd
from fl_dp.models.dense import Logistic
from fl_dp.streams import Streams

EQUAL = Algorithm("equal")


def synthetic(rows=300, features=6, classes=2, density=1.0, seed=0):
    generator = np.random.default_rng(seed)
    truth = generator.normal(size=(features, classes))

    def split(count):
        x = generator.normal(size=(count, features)) * (
            generator.random((count, features)) < density
        )
        labels = (x @ truth + generator.normal(scale=0.5, size=(count, classes))).argmax(axis=1)
        return Split(x.astype(np.float32), labels, generator.integers(0, 3, count))

    return Dataset(split(rows), split(200), tuple(map(str, range(classes))), ("a", "b", "c"))


def unequal(rows, groups=3):
    """Synthetic groups whose labels differ, and which the inputs nearly give away."""
    generator = np.random.default_rng(0)

    def split(count):
        own, x = generator.integers(0, groups, count), generator.normal(size=(count, 2))
        labels = 1 * (x @ [1.5, 1] + 1.5 * own - 1.5 + generator.logistic(size=count) > 0)
        told = np.eye(groups)[own] + generator.normal(size=(count, groups)) / 10
        return Split(np.hstack([x, told]).astype(np.float32), labels, own)

    return Dataset(split(rows), split(400), ("no", "yes"), ("a", "b", "c")[:groups])


def clinic(rows=600, seed=0):
    """A synthetic table of patients."""
    generator = np.random.default_rng(seed)
    age, crp = generator.integers(30, 96, rows), generator.lognormal(2.3, 0.8, rows).round(1)
    egfr, bmi = generator.integers(15, 125, rows), generator.normal(27, 4, rows).round(1)
    risk = (age - 65) / 12 + crp / 10 - (egfr - 70) / 25 + (bmi - 27) / 4 - 2
    sex, event = generator.choice(["Female", "Male"], rows), risk > generator.logistic(size=rows)
    columns = {"age": age, "sex": sex, "crp": crp, "egfr": egfr, "bmi": bmi, "event": 1 * event}
    return pd.DataFrame(columns)


def people(rows=400, seed=0):
    """A synthetic table with numbers, categories, dates and gaps."""
    generator = np.random.default_rng(seed)
    score = generator.normal(2000, 900, rows).round(2)
    days = pd.to_timedelta(generator.integers(0, 900, rows), "D")
    return pd.DataFrame(
        {
            "age": generator.integers(18, 70, rows),
            "score": np.where(generator.random(rows) < 0.05, np.nan, score),
            "joined": (pd.Timestamp("2020-01-01") + days).strftime("%Y-%m-%d"),
            "site": generator.choice(["north", "south", "São Paulo"], rows),
            "sex": generator.choice(["F", "M"], rows, p=[0.4, 0.6]),
            "hired": np.where(score + generator.normal(0, 300, rows) > 2300, "yes", "no"),
        }
    )


def budget(epsilon=5.0, delta=1e-5, clip_norm=1.0, accountant="rdp", composition="tight"):
    return Privacy(epsilon, delta, clip_norm, accountant, composition)


def job(epsilon=5.0, lr=0.3, l2=1e-2, batch_size=16, class_weights=None, **changes):
    settings = {
        "partition": Iid(),
        "mechanism": DpSgd(),
        "model": Logistic(),
        "algorithm": Algorithm("size"),
        "audit": Audit(),
        "training": Training(lr, batch_size, 1, l2, class_weights),
        "privacy": budget(epsilon),
        "nodes": 3,
        "rounds": 2,
        "seed": 0,
        "device": "cpu",
    }
    made = Job(**settings | changes)
    assert made.assembly  # which raises for parts that do not fit
    return made


def started(data, *jobs, on=("lanes", "cpu")):
    """A pack of runs before their first round, on one engine."""
    pack = [Run(each, data) for each in jobs]
    engine = make_engine(Placement(*on), pack[0].data, pack[0].architecture)
    for run in pack:
        run.move_to(engine)
    return pack


def trained(data, *jobs, on=("lanes", "cpu")):
    pack = started(data, *jobs, on=on)
    list(rounds.train(pack, pack[0].engine))
    return pack[0] if len(jobs) == 1 else pack


def start_of(network, seed=0):
    return np.random.default_rng(seed).normal(scale=0.2, size=network.size).astype(np.float32)


def lane(start, rows, *, rate=0.2, steps=4, clip=math.inf, sigma=0.0, streams=None, **step):
    schedule = Schedule(len(rows), rate, steps, clip, sigma)
    step = ClientStep(**{"lr": 0.1, "l2": 0.0} | step)
    return Lane(start, np.asarray(rows), schedule, streams or Streams(0, 0, 1), step)
