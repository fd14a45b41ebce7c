"""A run's artifacts, in the store of the working folder."""

import json
from pathlib import Path

from fl_dp.papers.known import PAPERS
from fl_dp.reporting.build import write_report
from fl_dp.tracking.store import Store


def artifact(run_id, name):
    return Path("mlartifacts", run_id, "artifacts", name)


def privacy_of(run_id):
    return json.loads(artifact(run_id, "privacy.json").read_bytes())


def report(name):
    """Write an experiment's report, as the command does, and return its folder."""
    return write_report(Store.at(None, name), None, [], "accuracy", PAPERS.get(name)).parent
