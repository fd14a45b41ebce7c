"""A run's artifacts, in the store of the working folder."""

import json
from pathlib import Path


def artifact(run_id, name):
    return Path("mlartifacts", run_id, "artifacts", name)


def privacy_of(run_id):
    return json.loads(artifact(run_id, "privacy.json").read_bytes())
