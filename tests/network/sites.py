"""Sites on synthetic tables, and a link to them that stays in this process."""

from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from fl_dp.config.parsing.python import axes_from
from fl_dp.errors import FlDpError
from fl_dp.network.approvals import Approvals
from fl_dp.network.coordinator import Coordinator
from fl_dp.network.files import SiteFile
from fl_dp.network.ledger_file import LedgerFile
from fl_dp.network.settings import study_for_sites
from fl_dp.network.site import Site
from fl_dp.network.trial import make_trial
from fl_dp.network.wire import Message

NAMES = "a", "b", "c"
DECLARED = {
    "dataset.bounds": {"x": [-3, 3], "size": [-20, 20], "days": [0, 400]},
    "dataset.categories": {"ward": ["east", "west"], "sex": ["F", "M"], "ill": [0, 1]},
}
STUDY = DECLARED | {"dataset.features": ["x", "ward", "sex"], "dataset.target": "ill"}
STUDY |= {"model": "logistic", "epsilon": 2, "rounds": 3}


def table(rows, seed):
    draw = np.random.default_rng(seed)
    x, sex = draw.normal(size=rows).round(2), draw.choice(["F", "M"], rows)
    risk = 2 * x + (sex == "M") - 0.5
    return pd.DataFrame(
        {
            "x": x,
            "sex": sex,
            "ward": draw.choice(["east", "west"], rows),
            "ill": 1 * (risk + draw.logistic(size=rows) > 0),
            "size": (3 * risk + draw.normal(size=rows)).round(1),
            "days": (draw.exponential(150 * np.exp(-risk / 2)) + 1).round().clip(max=400),
            "died": 1 * (draw.random(rows) < 0.8),
        }
    )


def trial(rows=300, names=NAMES, port=1, epsilon=5.0, out="trial"):
    for place, name in enumerate(names):
        table(rows + 100 * place, place).to_csv(f"{name}.csv", index=False)
    limits = {"epsilon": epsilon, "delta": 1e-4, "trust": ["local", "secure_sum"]}
    limits["columns"] = list(table(1, 0))
    files = {name: Path(f"{name}.csv") for name in names}
    make_trial(Path(out), files, f"127.0.0.1:{port}", limits, {"unit": "row"}, new_ledgers=True)


def path_of(name):
    return Path(f"trial/sites/{name}/site.yaml")


def edit(name, section, **changes):
    content = yaml.safe_load(path_of(name).read_text())
    (content[section] if section else content).update(changes)
    path_of(name).write_text(yaml.safe_dump(content, default_style='"'))


class Direct:
    """With `seed`, the sites' noise is that of a simulation with this seed."""

    def __init__(self, names=NAMES, seed=None):
        self.greeting, self.sent, self._seed = b"", [], seed
        self.sites = {name: self.started(name) for name in names}

    def started(self, name):
        fixed = () if self._seed is None else (lambda: self._seed,)
        return Site(SiteFile.read(path_of(name).resolve()), *fixed)

    def exchange(self, requests):
        answers = {name: self.sites[name].answer(own) for name, own in requests.items()}
        self.sent += [(n, Message.of(requests[n]), Message.of(answers[n])) for n in requests]
        return answers

    def tell(self, request):
        for site in self.sites.values():
            site.answer(request)

    def spent(self):
        return [site.spending.total()[0] for site in self.sites.values()]


class Killed(BaseException):
    pass


class Stopping(Direct):
    """The coordinator dies once it has had the answers to so many requests."""

    def __init__(self, requests):
        super().__init__()
        self.most = requests

    def exchange(self, requests):
        if b"query" in requests["a"] and self.sites["a"].spending.answered(self.study) >= self.most:
            raise Killed
        self.study = Message.of(self.greeting).head["study"]
        return super().exchange(requests)


def settings_of(changes=()):
    return study_for_sites(axes_from([STUDY | dict(changes)], {}, sweeps=False))[1]


def approve(settings, names=NAMES):
    """Approve without the check, as an operator could with --despite. A used approval stays."""
    for name in names:
        file = SiteFile.read(path_of(name))
        with closing(LedgerFile(file.ledger)) as ledger, suppress(FlDpError):
            Approvals(ledger).add(settings, file.table)


def coordinator(changes=(), names=NAMES, approved=True):
    if approved:
        approve(settings_of(changes), names)
    return Coordinator(axes_from([STUDY | dict(changes)], {}, sweeps=False), list(names))


def run(link, changes=()):
    own = coordinator(changes, link.sites)
    return own.train(own.agree(link), link)
