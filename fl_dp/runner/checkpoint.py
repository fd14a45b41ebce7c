"""A job's checkpoint: its state after the last round that was saved.

It holds the seed, so only its owner may read it, and it is deleted once the run has finished.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fl_dp.federated.round import Memory
from fl_dp.federated.server import State
from fl_dp.streams import Secret
from fl_dp.tracking.checkpoints import checkpoint_file, intact_arrays
from fl_dp.tracking.formats import FORMAT, check_format, upgraded_memory
from fl_dp.tracking.secret import draft_of, private_file
from fl_dp.tracking.store import Store


def seed_files(store: Store, job: str) -> list[Path]:
    """List the files with a job's seed: its checkpoint, and the draft of a save that was killed."""
    path = checkpoint_file(store, job)
    return [file for file in (path, draft_of(path)) if file.exists()]


def remove_checkpoint(store: Store, job: str) -> None:
    """Delete every file that holds the seed of the job with this id."""
    for file in seed_files(store, job):
        file.unlink()


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """All that a job needs, besides its settings and its table, to go on after an interruption."""

    attempt: str  # ties it to its MLflow run
    noise: list[float]  # each client's noise multiplier, which a resumed job must still have
    state: State

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path`. A file that is there is replaced whole, or not at all."""
        state = self.state
        arrays = {
            f"{part}/{name}": array
            for part, memory in state.memory.items()
            for name, array in memory.items()
        }
        header = {
            "format": FORMAT,
            "attempt": self.attempt,
            "noise": self.noise,
            "seed": state.seed,
            "history": state.history,
            "times": state.times,
            "secret": isinstance(state.seed, Secret),
            "arrays": len(arrays),
        }
        text = np.frombuffer(json.dumps(header).encode(), np.uint8)
        with private_file(path) as file:
            np.savez(file, header=text, weights=state.weights, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint | None":
        """Read a checkpoint, or return None if the file is missing or damaged."""
        arrays = intact_arrays(path)
        if "header" not in arrays:
            return None
        header = json.loads(arrays.pop("header").tobytes())
        check_format(header["format"], str(path))
        weights = arrays.pop("weights", None)
        # No checksum covers an archive's list of files, so damage there can hide some.
        if weights is None or len(arrays) != header.get("arrays", len(arrays)):
            return None
        memory: dict[str, Memory] = {}
        for key, array in arrays.items():
            part, _, name = upgraded_memory(key).partition("/")
            memory.setdefault(part, {})[name] = array
        history, times = tuple(header["history"]), tuple(header["times"])
        # A run that is not marked as secret began with the ordinary generators, and must keep them.
        seed = Secret(header["seed"]) if header.get("secret") else header["seed"]
        return cls(header["attempt"], header["noise"], State(seed, weights, memory, history, times))
