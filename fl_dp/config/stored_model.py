"""From a stored model's description back to its PyTorch module."""

import pickle
from typing import Any

import numpy as np
from torch import nn

from fl_dp.config.composing.construct import locate
from fl_dp.data.encoding.features import Encoding
from fl_dp.errors import FlDpError, first_line
from fl_dp.models.adapters import Instance
from fl_dp.models.custom import Custom, holding, seeded
from fl_dp.models.dense import Network
from fl_dp.models.head import with_head
from fl_dp.models.interface import shape_of
from fl_dp.streams import Streams


def custom_of(described: dict[str, Any], given: Any = None) -> Custom:
    """`given` is a class or an instance, to be used in place of the stored one."""
    if given is None and "pickled" in described:
        try:
            given = pickle.loads(described["pickled"])
        except Exception as error:  # it may import anything
            raise FlDpError(
                f"The stored module cannot be rebuilt ({first_line(error)}). Give load_model one "
                "of the same layers, as model=."
            ) from error
    if isinstance(given, nn.Module):
        return Custom(Instance(given), {})
    return Custom(locate("model", given or described["target"]), described["arguments"])


def outputs_of(stored: dict[str, Any]) -> int:
    """How many scores a user's module gives a row."""
    return stored["model"].get("outputs", len(stored["classes"]))


def module_of(stored: dict[str, Any], state: dict[str, np.ndarray], given: Any = None) -> nn.Module:
    """With its trained weights, in evaluation mode. It gives (rows, outputs)."""
    described, inputs = stored["model"], Encoding.from_json(stored["encoding"]).inputs
    if "sizes" in described:
        return holding(Network.described(described).module(), state, "The model").eval()
    custom = custom_of(described, given)
    # Not `build`, whose refusals are for training: a model that has been stored must still open.
    with custom.blamed("cannot be built again"), seeded(Streams(0), "constants"):
        module = custom.construct(inputs, outputs_of(stored))
    module = holding(module, state, custom.target).eval()
    return with_head(module, shape_of(inputs), **stored["head"]) if "head" in stored else module
