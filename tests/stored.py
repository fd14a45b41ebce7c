"""A run's artifacts, in the store of the working folder."""

import json
from pathlib import Path

import fl_dp


def artifact(run_id, name):
    return Path("mlartifacts", run_id, "artifacts", name)


def privacy_of(run_id):
    return json.loads(artifact(run_id, "privacy.json").read_bytes())


def report(name):
    """Write an experiment's report, as the command does, and return its folder."""
    return fl_dp.report(name, best="accuracy").page.parent
