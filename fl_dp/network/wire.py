"""A message between a coordinator and a site: a line of JSON, and then arrays of numbers.

Nothing in it can name code, and every number takes four bytes.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fl_dp.errors import FlDpError

_TYPES = "<f4", "<u4"  # the second is for masked numbers


class RefusalError(FlDpError):
    """What a site tells the coordinator. Its text must follow from no row."""


class Message(NamedTuple):
    head: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray] = {}

    def packed(self) -> bytes:
        arrays = {k: np.asarray(a, _TYPES[a.dtype.kind == "u"]) for k, a in self.arrays.items()}
        layout = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
        line = json.dumps([self.head, layout], sort_keys=True).encode()
        return b"".join([line, b"\n", *(array.tobytes() for array in arrays.values())])

    @classmethod
    def of(cls, packed: bytes) -> "Message":
        line, _, rest = packed.partition(b"\n")
        try:
            (head, layout), arrays, start = json.loads(line), {}, 0
            for name, kind, shape in layout:
                count, kind = math.prod(shape), _TYPES[_TYPES.index(kind)]
                arrays[name] = np.frombuffer(rest, kind, count, start).reshape(shape).copy()
                start += 4 * count
            return cls(dict(head), arrays)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise RefusalError("The message is none of fl_dp's.") from error

    def array(self, name: str, shape: tuple[int, ...], most: float = math.inf) -> np.ndarray:
        """It must have this shape, and be finite and smaller than `most`."""
        array = self.arrays.get(name)
        if array is None or array.shape != shape or not (abs(array) < most).all():
            raise RefusalError(f"The message's {name} must be {shape} numbers below {most:g}.")
        return array
