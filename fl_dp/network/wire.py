"""A message between a coordinator and a site: a line of JSON, and then arrays of numbers.

Nothing in it can name code, and every number takes four bytes.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from fl_dp.engines.lane import ClientStep
from fl_dp.errors import FlDpError
from fl_dp.gate.client import Steering
from fl_dp.gate.training import GRADIENTS

PUBLIC = "public "  # starts the name of each of a query's public arrays

_TYPES = "<f4", "<u4"  # the second is for masked numbers
_LEAST_CLIP_NORM, _MOST_STEERED = 1e-3, 1e3


class RefusalError(FlDpError):
    """What a site tells the coordinator. Its text must follow from no row."""


class Request(BaseModel):
    """The head of a message that asks a query."""

    model_config = ConfigDict(extra="forbid", strict=True)

    query: Annotated[str, Field(max_length=300)]  # its key
    round: Annotated[int, Field(ge=0, le=10**6)] = 0
    step: Annotated[int, Field(ge=0, le=10**9)] = 0  # how often this round has asked it before
    share: Annotated[float, Field(ge=1e-6, le=1)] = 1.0  # of one release

    @property
    def name(self) -> str:
        """What a site's ledger calls it. A site answers each name once."""
        return f"{self.query} {self.round}.{self.step}"

    @property
    def follows(self) -> str | None:
        """The name of a request that a coordinator must have made before this one, if any."""
        if self.step:
            return f"{self.query} {self.round}.{self.step - 1}"
        return f"{GRADIENTS} {self.round - 1}.0" if self.round > 1 else None


class Notice(BaseModel):
    """The head of a message that tells the sites how far the coordinator has come."""

    model_config = ConfigDict(extra="forbid", strict=True)

    saved: Annotated[int, Field(ge=0, le=10**6)] = 0  # the last round that it will not ask again
    finished: bool = False


class Message(NamedTuple):
    """Plain values, and named arrays."""

    head: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray] = {}

    def packed(self) -> bytes:
        """The message as it is sent."""
        arrays = {k: np.asarray(a, _TYPES[a.dtype.kind == "u"]) for k, a in self.arrays.items()}
        layout = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
        line = json.dumps([self.head, layout], sort_keys=True).encode()
        return b"".join([line, b"\n", *(array.tobytes() for array in arrays.values())])

    @classmethod
    def of(cls, packed: bytes) -> "Message":
        """The message in these bytes. Anything else is refused."""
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
        """The float32 array of this name. It must have this shape, and be smaller than `most`."""
        array = self.arrays.get(name)
        if array is None or array.shape != shape or not (abs(array) < most).all():
            raise RefusalError(f"The message's {name} must be {shape} numbers below {most:g}.")
        return array.astype(np.float32)


def steering_arrays(steering: Steering, planned: ClientStep) -> dict[str, np.ndarray]:
    """What the controllers have made of the planned step, as a message's arrays."""
    step = steering.step
    steerable = {name: getattr(step, name) for name in ("lr", "l2", "proximal", "group_weights")}
    if replace(planned, **steerable) != step:
        raise FlDpError(
            f"on real sites, a controller can steer only the clip norm and {', '.join(steerable)}"
        )
    arrays = {"steering": np.array([step.lr, step.l2, step.proximal, steering.clip_norm])}
    return arrays | ({"group_weights": np.array(step.group_weights)} if step.group_weights else {})


def steering_in(message: Message, planned: ClientStep, groups: int) -> Steering:
    """The steering that `steering_arrays` put in a message. None of it changes a step's cost."""
    lr, l2, proximal, clip_norm = message.array("steering", (4,), _MOST_STEERED).tolist()
    if clip_norm < _LEAST_CLIP_NORM:  # the noise of a far smaller one would round to nothing
        raise RefusalError(f"The clip norm must be at least {_LEAST_CLIP_NORM:g}.")
    step = replace(planned, lr=lr, l2=l2, proximal=proximal)
    if "group_weights" in message.arrays:
        weights = message.array("group_weights", (groups, 2), _MOST_STEERED)
        step = replace(step, group_weights=tuple(map(tuple, weights.tolist())))
    return Steering(step, clip_norm)
