"""A user's own PyTorch module."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import cloudpickle
import numpy as np
import torch
from torch import nn

from fl_dp.errors import FlDpError, require
from fl_dp.identity import digest, own_code, plain_values, revisions
from fl_dp.models.adapters import (
    Instance,
    OneScore,
    RowLoss,
    TaskLoss,
    TwoScores,
    UserLoss,
    as_written,
    loss_code,
    loss_gradients,
    name_of,
    output_activation,
    trial_loss,
)
from fl_dp.models.cnn import Cnn
from fl_dp.models.examples import Examples, first_scores, require_known_ids
from fl_dp.models.interface import Inputs, shape_of
from fl_dp.models.losses import CROSS_ENTROPY, Loss
from fl_dp.models.norms import keep_frozen
from fl_dp.models.recognition import dense_stack
from fl_dp.models.rows_apart import Vectorised, axis_advice, rows_apart
from fl_dp.models.tracing import Trace, trace_module
from fl_dp.streams import GLOBAL_GENERATORS, Streams


@dataclass(frozen=True)
class Custom:
    factory: Callable[..., nn.Module]
    arguments: dict[str, Any]
    loss: Any = None  # the user's, in place of cross-entropy

    dense: ClassVar[bool] = False
    linear: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not (isinstance(self.factory, Instance) or hasattr(self.factory, "__qualname__")):
            raise FlDpError(
                "model: give a module, its class, or a function that builds one. Its arguments "
                'are settings, as in {"model.width": 32}.'
            )
        for name, value in self.arguments.items() if isinstance(self.factory, Instance) else ():
            raise FlDpError(f"model.{name}={value}: a module that is built takes no settings.")
        advice = "give a function of the outputs and the labels."
        require(self.loss is None or callable(self.loss), "training.loss", self.loss, advice)

    @property
    def target(self) -> str:
        return name_of(self.factory)

    @property
    def built_in(self) -> bool:
        return self.factory is Cnn

    def digest(self, features: Inputs, outputs: int) -> str:
        """A digest of the module's code, its layers and its scores on fixed rows."""
        module, scores = self.probe(features, outputs)
        kinds: list[Any] = [type(layer) for layer in module.modules()]
        if not isinstance(self.factory, Instance):
            kinds.insert(0, self.factory)
        layers = [_describe(name, layer) for name, layer in module.named_modules()]
        return digest(own_code(kinds), revisions(kinds), layers, scores)

    def loss_digest(self, features: Inputs, classes: int) -> str:
        """A digest of the user's loss: its code, and its gradients at fixed scores."""
        with seeded(Streams(0), "constants"):
            loss = UserLoss.of(self.loss, self.construct(features, classes))
            gradients = loss_gradients(loss, classes)[..., :20].flatten().tolist()
        return digest(loss_code(self.loss), [f"{x:.3g}" for x in gradients])

    def probe(self, features: Inputs, outputs: int) -> tuple[nn.Module, list[list[float]]]:
        """A module with fixed weights, and some of its scores for fixed rows."""
        with seeded(Streams(0), "constants"):
            module = self.construct(features, outputs)
            scores = tensor_scores(module, Examples.of(module, shape_of(features)).draw(2)).numpy()
        return module, (scores[:, :4].astype(float).round(3) + 0).tolist()

    def construct(self, features: Inputs, outputs: int) -> nn.Module:
        """Build the module. The sizes go to `in_features` or `in_shape`, and `out_features`; or
        else to the arguments left unset."""
        parameters, row = inspect.signature(self.factory).parameters, shape_of(features)
        sizes: dict[str, Any] = {"in_features": math.prod(row), "out_features": outputs}
        given = {name: size for name, size in sizes.items() if name in parameters} | self.arguments
        if "in_shape" in parameters.keys() - given:
            given["in_shape"] = row
            del sizes["in_features"]
        unset = [
            name
            for name, parameter in parameters.items()
            if name not in given
            and parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        left = [size for name, size in sizes.items() if name not in given]
        module = self.factory(**given, **dict(zip(unset, left, strict=False)))
        return _adapted(module, row, outputs)

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> "Wrapped":
        if self.loss is not None and loss != CROSS_ENTROPY:
            raise FlDpError(
                f"training.loss={name_of(self.loss)}: it is for a target that is a class, and this "
                "task has its own loss. Leave it unset."
            )
        kind = "classes" if loss == CROSS_ENTROPY else "output(s)"
        row = " × ".join(map(str, shape_of(features)))
        with self.blamed(f"cannot be trained on {row} features and {outputs} {kind}"):
            return Wrapped(self, features, outputs, loss)

    @contextmanager
    def blamed(self, fault: str) -> Iterator[None]:
        """Turn whatever the user's code raises into an error that names the model."""
        try:
            yield
        except Exception as error:
            name = "model=cnn" if self.built_in else f"model._target_={self.target}"
            raise FlDpError(f"{name} {fault}: {error}") from error


def _adapted(module: nn.Module, row: tuple[int, ...], outputs: int) -> nn.Module:
    """The module in training mode, as one that maps float32 rows to (rows, outputs)."""
    for layer in module.modules():
        if getattr(layer, "inplace", False):  # the same result, and the rows stay as they are
            vars(layer)["inplace"] = False
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):  # the noise is dense in any case
            layer.sparse = False
    keep_frozen(module)
    shape = tuple(first_scores(module, row).shape)  # which also sizes lazy layers
    if outputs == 2 and shape in ((3,), (3, 1)):
        module = TwoScores(module, flat=shape == (3,))
    elif outputs == 1 and shape == (3,):
        module = OneScore(module)
    elif shape != (3, outputs):
        raise ValueError(f"3 rows gave shape {shape}, not {3, outputs}{axis_advice(module)}")
    return module.train()


def holding(module: nn.Module, state: dict[str, np.ndarray], name: str) -> nn.Module:
    try:
        as_written(module).load_state_dict({k: torch.tensor(array) for k, array in state.items()})
    except RuntimeError as error:
        raise FlDpError(f"{name} no longer fits the stored weights. {error}") from error
    return module


def _describe(name: str, layer: nn.Module) -> str:
    """A layer's class, its options such as a dropout rate, and the shapes of its parameters."""
    options = {key: value for key, value in sorted(vars(layer).items()) if key[0] != "_"}
    shapes = [(*p.shape, p.requires_grad) for p in layer.parameters(recurse=False)]
    return plain_values([name, type(layer).__qualname__, options, shapes])


@contextmanager
def seeded(streams: Streams, purpose: str, device: str = "cpu") -> Iterator[None]:
    """Seed the global generators that layers on `device` draw from, and restore them afterwards.

    No other GPU is touched, since that would fail where PyTorch cannot use it.
    """
    seed, place = int(streams.key(purpose).view(np.uint64)[0]), torch.device(device)
    gpus = [place.index or 0] if place.type == "cuda" else []
    with GLOBAL_GENERATORS, torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class Wrapped:
    """A user's module as an `Architecture`. Buffers and frozen layers stay as first built."""

    def __init__(self, model: Custom, features: Inputs, outputs: int, loss: Loss) -> None:
        self._model, self._sizes, self.shape = model, (features, outputs), shape_of(features)
        self.loss, self.outputs = loss, outputs
        classifies = loss == CROSS_ENTROPY
        with seeded(Streams(0), "constants"):
            self._module = model.construct(features, outputs)
            if isinstance(self._module, TwoScores) and not classifies:
                raise ValueError("it gives a row one score, and this task needs two")
            self.examples = Examples.of(self._module, self.shape)
            self.row_loss: RowLoss | None = None  # the user's, which trains in place of `loss`
            if model.loss is not None:
                self.row_loss = UserLoss.of(model.loss, self._module)
            logits = classifies or getattr(loss, "takes_logits", False)
            self.ends_in = output_activation(self._module, self.examples) if logits else ""
            if self.row_loss and not loss_gradients(self.row_loss, outputs).any():
                raise ValueError("training.loss has no gradient; one logit needs a binary loss")
            losses = self.row_loss or TaskLoss(loss), self.row_loss or trial_loss
            self.rows_apart = rows_apart(self._module, self.examples, *losses)
            self.vectorised = isinstance(self.rows_apart, Vectorised)
            plain = self.vectorised and not self.row_loss and not self.examples.ids
            self.stack = dense_stack(self._module, self.shape, loss) if plain else None
        self.size = sum(parameter.numel() for parameter in trainable(self._module))

    @cached_property
    def trace(self) -> Trace:
        with seeded(Streams(0), "constants"):
            return trace_module(self._module, self.examples)

    def require_known_ids(self, features: np.ndarray, name: str) -> None:
        require_known_ids(self._module, torch.tensor(features).reshape(-1, *self.shape), name)

    def initial(self, streams: Streams) -> np.ndarray:
        with seeded(streams, "initial"):
            fresh = self._model.construct(*self._sizes)
        return nn.utils.parameters_to_vector(trainable(fresh)).detach().numpy()

    def module(self) -> nn.Module:
        return copy.deepcopy(self._module)

    def order(self) -> np.ndarray:
        return np.arange(self.size)

    def holding(self, weights: torch.Tensor) -> nn.Module:
        """A module with these weights, on their device."""
        module = self.module().to(weights.device)
        nn.utils.vector_to_parameters(weights.clone(), trainable(module))
        return module

    def scores(self, weights: np.ndarray, features: np.ndarray) -> np.ndarray:
        return module_scores(self.holding(torch.tensor(weights)), self.shape, features)

    def export(self, weights: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        module = self.holding(torch.tensor(weights))
        state = {name: value.numpy() for name, value in as_written(module).state_dict().items()}
        model = self._model
        described: dict[str, Any] = {"target": model.target, "arguments": model.arguments}
        described["outputs"] = self.outputs
        if isinstance(model.factory, Instance):  # nothing could build it again by name
            described["pickled"] = cloudpickle.dumps(model.factory())
        return described, state


def module_scores(module: nn.Module, shape: tuple[int, ...], features: np.ndarray) -> np.ndarray:
    rows = torch.tensor(features).reshape(-1, *shape)
    try:
        return tensor_scores(module, rows).numpy()
    except (IndexError, RuntimeError):
        if Examples.of(module, shape).ids:
            require_known_ids(module, rows, "The inputs")
        raise


def rows_at_a_time(width: int) -> int:
    """How many rows to score at once. A wide row, such as an image, has many activations."""
    return min(max(2**19 // width, 1), 8192)


@torch.no_grad()
def tensor_scores(module: nn.Module, features: torch.Tensor) -> torch.Tensor:
    chunks = features.split(rows_at_a_time(math.prod(features.shape[1:])))
    with GLOBAL_GENERATORS:  # a module may draw in evaluation too
        return torch.cat([torch.atleast_2d(module.eval()(chunk)) for chunk in chunks])
