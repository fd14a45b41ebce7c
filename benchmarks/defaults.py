"""How far `training.lr=auto` is from the best rate, with the last half of the rounds averaged.

    python -m benchmarks.defaults SETTINGS...

For each job of the sweep, five multiples of the automatic rate are trained, and the best on the
validation rows is set beside the automatic one on the held-out rows.
"""

import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np

from fl_dp.config.compose import Composer
from fl_dp.config.overrides import parse
from fl_dp.config.sweep import plan_sweep, run_name, varied
from fl_dp.engines.select import Placement, make_engine
from fl_dp.federated.run import Run
from fl_dp.federated.scoring import Scorer
from fl_dp.runner.loading import Loader

_MULTIPLES = (0.25, 0.5, 1.0, 2.0, 4.0)
_SETTINGS = ("training.lr=auto", "training.average=0.5", "dataset.validation_fraction=0.2")


def final_aucs(pack: list[Run]) -> np.ndarray:
    """(jobs, validation and held out) after the last round, and 0 for a job that diverged."""
    engine = make_engine(Placement("lanes", "cpu"), pack[0].data, pack[0].architecture, threads=2)
    for _ in range(pack[0].job.rounds):
        rounds = [run.begin_round() for run in pack]
        lanes = [lane for run, round in zip(pack, rounds, strict=True) for lane in run.lanes(round)]
        trained = np.split(engine.train(lanes), len(pack))
        for run, round, models in zip(pack, rounds, trained, strict=True):
            run.advance(run.serve(models, round), {})
    scorer, found = Scorer(pack[0].data, False, engine), []
    for run in pack:
        (summary,) = scorer.summarise(run.model(run.state, run.rounds_done)[None], run)
        aucs = [np.nanmean(summary[rows]["roc_auc"]) for rows in ("validation", "held out")]
        found.append(np.array(aucs) * summary["weights"]["finite"])
    return np.array(found)


def main() -> None:
    setups = plan_sweep(Composer.standalone(), parse([*_SETTINGS, *sys.argv[1:]]))
    keys, alike, gaps = varied(setups), defaultdict(list), []
    for setup, data, _ in Loader().load(setups).values():
        alike[data, setup.job.nodes, setup.job.rounds, setup.job.seed].append(setup)
    print(f"Held-out AUC at {_MULTIPLES} times the automatic rate; the one chosen; its gain")
    for (data, *_), group in alike.items():
        pack = [Run(setup.job, data) for setup in group for _ in _MULTIPLES]
        for run, multiple in zip(pack, _MULTIPLES * len(group), strict=True):
            step = replace(run.parts.step, lr=multiple * run.parts.step.lr)
            run.parts = replace(run.parts, step=step)
        with np.errstate(all="ignore"):
            found = final_aucs(pack).reshape(len(group), len(_MULTIPLES), 2)
        for setup, run, aucs in zip(group, pack[2 :: len(_MULTIPLES)], found, strict=True):
            best = aucs[:, 0].argmax()
            gaps.append(aucs[best, 1] - aucs[2, 1])
            row = " ".join(f"{auc:.3f}" for auc in aucs[:, 1])
            about = f"{run_name(setup, keys):42} lr={run.parts.step.lr:<8.3g}"
            print(f"{about} {row}  {_MULTIPLES[best]:4g} {gaps[-1]:+.3f}", flush=True)
    within = sum(gap <= 0.01 for gap in gaps)
    print(f"Within 0.01: {within} of {len(gaps)}; mean {np.mean(gaps):.3f}, worst {max(gaps):.3f}")


if __name__ == "__main__":
    main()
