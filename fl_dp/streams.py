"""Random streams, keyed by (seed, purpose, client, round).

No stream depends on what else is running, so a job gives the same result alone or packed, on any
engine, and after a resume.
"""

import hashlib
import threading
from dataclasses import dataclass

import numpy as np

# Held by whatever draws from the process-wide generators, which a worker's threads share.
GLOBAL_GENERATORS = threading.RLock()


class Secret(int):
    """A seed that nobody knows. Its streams come from a cryptographic generator."""


class LastingSecret(Secret):
    """A secret that follows from a store's key, so that other jobs can have the same one."""


@dataclass(frozen=True)
class Streams:
    """The random streams of one client, or with -1 of the server, in one round."""

    seed: int
    client: int = -1
    round: int = 0

    @property
    def secret(self) -> bool:
        """Whether nobody knows the seed."""
        return isinstance(self.seed, Secret)

    def _digest(self, purpose: str, size: int) -> bytes:
        name = f"{self.seed}/{purpose}/{self.client}/{self.round}"
        return hashlib.blake2b(name.encode(), digest_size=size).digest()

    def key(self, purpose: str) -> np.ndarray:
        """Four 32-bit words that start the engines' Philox generator."""
        return np.frombuffer(self._digest(purpose, 16), "<u4").copy()

    def cipher_key(self, purpose: str) -> np.ndarray:
        """Eight 32-bit words that key the engines' ChaCha20. `generator` never has the same key."""
        return np.frombuffer(self._digest(f"engines/{purpose}", 32), "<u4").copy()

    def generator(self, purpose: str) -> np.random.Generator:
        """A new generator at the start of the stream for this purpose."""
        if not self.secret:
            return np.random.default_rng(self.key(purpose))
        from randomgen import ChaCha

        key = np.frombuffer(self._digest(purpose, 32), "<u8").copy()
        return np.random.Generator(ChaCha(key=key, rounds=20))
