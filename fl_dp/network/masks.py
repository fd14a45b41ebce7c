"""A secure sum by pairwise masks (Bonawitz et al. 2017), over whole numbers modulo 2³².

Each two sites agree on a key by X25519. HKDF makes of it a key for one request, and ChaCha20 a mask
from that, which one of them adds and the other subtracts. The masks cancel only in the sum over all
the sites, and only if all of them were asked the same.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_UNITS = 2**30  # in the bound, which leaves room for every site's rounding


class Masks:
    def __init__(self, name: str, key: X25519PrivateKey, others: Mapping[str, str]) -> None:
        """`others` has the public key of each other site in the sum, in hexadecimal."""
        self._pairs = [
            (name < other, key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public))))
            for other, public in others.items()
        ]

    def masked(self, share: np.ndarray, bound: float, request: bytes) -> np.ndarray:
        """`share` has its noise already. No sum over the sites may exceed `bound`, and no `request`
        may ever be answered with two different shares."""
        total = np.rint(share.astype(float) * (_UNITS / bound)).astype(np.int64).astype(np.uint32)
        for adds, secret in self._pairs:
            key = HKDF(SHA256(), 32, None, b"fl_dp mask " + request).derive(secret)
            cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
            mask = np.frombuffer(cipher.update(bytes(total.nbytes)), "<u4").reshape(total.shape)
            total = total + mask if adds else total - mask
        return total


def unmasked(messages: Sequence[np.ndarray], bound: float) -> np.ndarray:
    total = np.asarray(np.sum(messages, axis=0, dtype=np.uint32))
    return total.view(np.int32) * (bound / _UNITS)
