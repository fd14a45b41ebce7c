"""Rebuilds a stored model's PyTorch module from its description."""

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


def custom_of(described: dict[str, Any], substitute: Any = None) -> Custom:
    """Return what builds a stored module of a user's.

    `substitute` is a class or an instance, to be used in place of the stored one.
    """
    model = substitute
    if model is None and "pickled" in described:
        try:
            model = pickle.loads(described["pickled"])
        except Exception as error:  # it may import anything
            raise FlDpError(
                f"The stored module cannot be rebuilt ({first_line(error)}). Give load_model one "
                "of the same layers, as model=."
            ) from error
    if isinstance(model, nn.Module):
        return Custom(Instance(model), {})
    return Custom(locate("model", model or described["target"]), described["arguments"])


def outputs_of(stored: dict[str, Any]) -> int:
    """Return how many scores a user's stored module gives a row."""
    return stored["model"].get("outputs", len(stored["classes"]))


def module_of(
    stored: dict[str, Any], state: dict[str, np.ndarray], substitute: Any = None
) -> nn.Module:
    """Rebuild a stored module with its trained weights, in evaluation mode.

    The module gives (rows, outputs). `substitute` is as in `custom_of`.
    """
    described = stored["model"]
    inputs = Encoding.from_json(stored["encoding"]).inputs
    if "sizes" in described:
        return holding(Network.described(described).module(), state, "The model").eval()
    custom = custom_of(described, substitute)
    # Not `build`, whose refusals are for training: a model that has been stored must still open.
    with custom.blamed("cannot be built again"), seeded(Streams(0), "constants"):
        module = custom.construct(inputs, outputs_of(stored))
    module = holding(module, state, custom.target, described.get("base")).eval()
    return with_head(module, shape_of(inputs), **stored["head"]) if "head" in stored else module
