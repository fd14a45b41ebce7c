"""Random streams, keyed by (seed, purpose, client, round).

No stream depends on what else is running, so a job gives the same result alone or packed, on any
engine, and after a resume.
"""

import hashlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Streams:
    seed: int
    client: int = -1
    round: int = 0

    def key(self, purpose: str) -> np.ndarray:
        """Four 32-bit words that start the engines' Philox generator."""
        name = f"{self.seed}/{purpose}/{self.client}/{self.round}"
        return np.frombuffer(hashlib.blake2b(name.encode(), digest_size=16).digest(), "<u4").copy()

    def generator(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(self.key(purpose))
