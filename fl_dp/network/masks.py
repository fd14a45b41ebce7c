"""A secure sum by pairwise masks (Bonawitz et al. 2017), over whole numbers modulo 2³².

Each two sites agree on a key by X25519. HKDF makes of it a key for one request, and ChaCha20 a mask
from that, which one of them adds and the other subtracts. The masks cancel only in the sum over all
the sites, and only if all of them were asked the same.

A site rounds its noisy share to a grid. That grid follows from the query's bound, the number of
rows and the noise alone, and is far finer than one share's noise, so rounding removes none of it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fl_dp.accounting.entry import Entry
from fl_dp.errors import FlDpError
from fl_dp.gate.private_sum import noise_std

_UNITS = 2**30  # in the limit, which leaves room for every site's rounding
_FAR = 12  # standard deviations, which no noise reaches
_LEAST_UNITS_IN_A_SHARE = 8  # in the standard deviation of one site's noise


def sum_limit(entry: Entry, rows: int, sensitivity: float, share: float) -> float:
    """A limit on every number in a noisy sum, so that none wraps around.

    The sum is over so many `rows`, and takes `share` of one of the entry's releases.
    """
    whole_noise = noise_std(entry, sensitivity, share, one_client=False)
    one_share = noise_std(entry, sensitivity, share, one_client=True)
    limit = rows * sensitivity + _FAR * whole_noise
    if one_share < _LEAST_UNITS_IN_A_SHARE * limit / _UNITS:
        raise FlDpError(
            "With so many rows and so little noise, a secure sum would round each site's noise "
            "away. Lower epsilon, or use trust=local."
        )
    return limit


class Masks:
    """One site's side of a secure sum."""

    def __init__(self, name: str, key: X25519PrivateKey, others: Mapping[str, str]) -> None:
        """`others` has the public key of each other site in the sum, in hexadecimal."""
        self._pairs = [
            (name < other, key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public))))
            for other, public in others.items()
        ]

    def masked(self, share: np.ndarray, limit: float, request: bytes) -> np.ndarray:
        """The site's share as masked whole numbers. `share` has its noise already.

        No sum over the sites may exceed `limit`, and no `request` may ever be answered with two
        different shares.
        """
        total = np.rint(share.astype(float) * (_UNITS / limit)).astype(np.int64).astype(np.uint32)
        for adds, secret in self._pairs:
            key = HKDF(SHA256(), 32, None, b"fl_dp mask " + request).derive(secret)
            cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
            mask = np.frombuffer(cipher.update(bytes(total.nbytes)), "<u4").reshape(total.shape)
            total = total + mask if adds else total - mask
        return total


def unmasked(messages: Sequence[np.ndarray], limit: float) -> np.ndarray:
    """The sum of the shares, from every site's masked message."""
    total = np.asarray(np.sum(messages, axis=0, dtype=np.uint32))
    return total.view(np.int32) * (limit / _UNITS)
