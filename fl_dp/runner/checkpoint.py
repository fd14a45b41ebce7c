"""A job's last saved round. It holds the seed, so it is private, and goes once it is logged."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fl_dp.federated.round import Memory
from fl_dp.federated.server import State
from fl_dp.streams import Secret
from fl_dp.tracking.formats import FORMAT, check_format, upgraded_memory
from fl_dp.tracking.store import Store


def checkpoint_file(store: Store, job: str) -> Path:
    return store.state / f"{job}.npz"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    attempt: str  # ties it to its MLflow run
    noise: list[float]  # each client's noise multiplier; with the rounds done, the privacy ledger
    state: State

    def save(self, path: Path) -> None:
        """Replace the file whole, or not at all."""
        state, draft = self.state, path.with_suffix(".draft")
        header = {"format": FORMAT, "attempt": self.attempt, "noise": self.noise}
        header |= {"seed": state.seed, "history": state.history, "times": state.times}
        header["secret"] = isinstance(state.seed, Secret)
        arrays = {
            f"{part}/{name}": array
            for part, memory in state.memory.items()
            for name, array in memory.items()
        }
        try:
            with draft.open("wb") as file:
                text = np.frombuffer(json.dumps(header).encode(), np.uint8)
                np.savez(file, header=text, weights=state.weights, **arrays)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint | None":
        if not path.exists():
            return None
        with np.load(path) as file:
            header = json.loads(file["header"].tobytes())
            check_format(header["format"], str(path))
            memory: dict[str, Memory] = {}
            for key in (key for key in file if "/" in key):
                part, _, name = upgraded_memory(key).partition("/")
                memory.setdefault(part, {})[name] = file[key]
            history, times = tuple(header["history"]), tuple(header["times"])
            # Without the mark, a run began with the ordinary generators, and must keep them.
            seed = Secret(header["seed"]) if header.get("secret") else header["seed"]
            state = State(seed, file["weights"], memory, history, times)
        return cls(header["attempt"], header["noise"], state)
