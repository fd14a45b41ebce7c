"""The study in fl_dp: one pack for each seed, as a sweep makes them."""

from benchmarks.peers.study import DELTA, HIDDEN, Study, Utility
from fl_dp.accounting.budget import Privacy
from fl_dp.data.dataset import Dataset
from fl_dp.data.partitions import Iid
from fl_dp.engines.select import Placement, make_engine
from fl_dp.federated import rounds
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.audit import Audit
from fl_dp.federated.job import Job
from fl_dp.federated.run import Run
from fl_dp.federated.training import Training
from fl_dp.federated.trust import Trust
from fl_dp.methods.client_level import ClientLevel
from fl_dp.methods.dpsgd import DpSgd
from fl_dp.methods.shared_noise import TrustedServer
from fl_dp.models.dense import Mlp


def run(study: Study, data: Dataset, seed: int) -> list[Utility]:
    jobs = [
        Job(
            partition=Iid(),
            trust=TrustedServer(steps=None) if study.sample_rate else Trust(),
            mechanism=ClientLevel(study.sample_rate) if study.sample_rate else DpSgd(),
            model=Mlp(HIDDEN),
            algorithm=Algorithm("equal" if study.sample_rate else "size"),
            audit=Audit(),
            training=Training(study.lr, study.batch_size, 1, 0.0),
            privacy=Privacy(epsilon, DELTA, study.clip_norm, "rdp", "tight"),
            nodes=study.nodes,
            rounds=study.rounds,
            seed=seed,
            device="cpu",
        )
        for epsilon in study.budgets
    ]
    pack = [Run(job, data) for job in jobs]
    list(rounds.train(pack, make_engine(Placement("lanes", "cpu"), data, pack[0].architecture)))
    if failures := [each.failure for each in pack if each.failure]:
        raise SystemExit(failures[0])
    return [
        Utility(*map(each.state.history[-1].__getitem__, ("accuracy", "roc_auc"))) for each in pack
    ]
