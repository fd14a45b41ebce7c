"""`model=custom`: builds, checks and identifies a user's own PyTorch module."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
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
from fl_dp.models.attention import allow_masks_under_vmap
from fl_dp.models.cnn import Cnn
from fl_dp.models.examples import Examples, first_scores, require_known_ids
from fl_dp.models.frozen import (
    Fingerprint,
    checked_base,
    has_large_base,
    repeatable_base,
    thin_copy,
)
from fl_dp.models.interface import Inputs, shape_of
from fl_dp.models.losses import CROSS_ENTROPY, Loss
from fl_dp.models.norms import keep_frozen
from fl_dp.models.recognition import dense_stack
from fl_dp.models.rows_apart import Vectorised, axis_advice, rows_apart, rows_at_a_time
from fl_dp.models.tracing import Trace, trace_module
from fl_dp.streams import GLOBAL_GENERATORS, Streams


@dataclass(frozen=True)
class Custom:
    """The settings of a user's model: what builds its module, and with which arguments.

    `factory` is the module's class, a function that builds one, or an `Instance`.
    """

    factory: Callable[..., nn.Module]
    arguments: dict[str, Any]
    loss: Any = None  # a loss of the user's, to train on in place of cross-entropy

    dense: ClassVar[bool] = False
    linear: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not (isinstance(self.factory, Instance) or hasattr(self.factory, "__qualname__")):
            raise FlDpError(
                "model: give a module, its class, or a function that builds one. Its arguments "
                'are settings, as in {"model.width": 32}.'
            )
        if isinstance(self.factory, Instance) and self.arguments:
            name, value = next(iter(self.arguments.items()))
            raise FlDpError(f"model.{name}={value}: a module that is built takes no settings.")
        advice = "give a function of the outputs and the labels."
        require(self.loss is None or callable(self.loss), "training.loss", self.loss, advice)

    @property
    def target(self) -> str:
        """The factory's name, which is logged as `model._target_`."""
        return name_of(self.factory)

    @property
    def built_in(self) -> bool:
        """Whether the module is fl_dp's own CNN, which is built in the same way as a user's."""
        return self.factory is Cnn

    def digest(self, features: Inputs, outputs: int) -> str:
        """Hash the module's code, its layers and its scores on fixed rows, for a job's id."""
        module, scores = self.probe(features, outputs)
        definitions: list[Any] = [type(layer) for layer in module.modules()]
        if not isinstance(self.factory, Instance):
            definitions.insert(0, self.factory)
        layers = [_describe_layer(name, layer) for name, layer in module.named_modules()]
        return digest(own_code(definitions), revisions(definitions), layers, scores)

    def loss_digest(self, features: Inputs, classes: int) -> str:
        """Hash the code of the user's loss and its gradients at fixed scores, for a job's id."""
        with seeded(Streams(0), "constants"):
            loss = UserLoss.of(self.loss, self.construct(features, classes))
            gradients = loss_gradients(loss, classes)[..., :20].flatten().tolist()
        return digest(loss_code(self.loss), [f"{x:.3g}" for x in gradients])

    def probe(self, features: Inputs, outputs: int) -> tuple[nn.Module, list[list[float]]]:
        """Build the module from a fixed seed, and return it with some scores of fixed rows."""
        with seeded(Streams(0), "constants"):
            module = self.construct(features, outputs)
            scores = tensor_scores(module, Examples.of(module, shape_of(features)).draw(2)).numpy()
        # Rounding hides the differences between machines, and adding 0 turns -0.0 into 0.0.
        return module, (scores[:, :4].astype(float).round(3) + 0).tolist()

    def construct(self, features: Inputs, outputs: int) -> nn.Module:
        """Call the factory, and return its module as one that maps rows to (rows, outputs).

        The sizes are passed as `in_features` or `in_shape`, and `out_features`. A factory without
        those names gets them in its first arguments that have no value.
        """
        parameters = inspect.signature(self.factory).parameters
        row_shape = shape_of(features)
        sizes: dict[str, Any] = {"in_features": math.prod(row_shape), "out_features": outputs}
        keywords = {
            name: size for name, size in sizes.items() if name in parameters
        } | self.arguments
        if "in_shape" in parameters.keys() - keywords:
            keywords["in_shape"] = row_shape
            del sizes["in_features"]
        unset = [
            name
            for name, parameter in parameters.items()
            if name not in keywords
            and parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        unplaced_sizes = [size for name, size in sizes.items() if name not in keywords]
        module = self.factory(**keywords, **dict(zip(unset, unplaced_sizes, strict=False)))
        return _adapt(module, row_shape, outputs)

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> "Wrapped":
        """Build the module for these sizes, and raise `FlDpError` if it cannot be trained."""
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


def _adapt(module: nn.Module, row_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Prepare a new module to map float32 rows to (rows, outputs), and put it in training mode."""
    for layer in module.modules():
        if getattr(layer, "inplace", False):  # it could overwrite the rows, and saves only memory
            vars(layer)["inplace"] = False
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):  # noise makes any gradient dense
            layer.sparse = False
    keep_frozen(module)
    allow_masks_under_vmap()
    shape = tuple(first_scores(module, row_shape).shape)  # this also sizes any lazy layers
    if outputs == 2 and shape in ((3,), (3, 1)):
        module = TwoScores(module, flat=shape == (3,))
    elif outputs == 1 and shape == (3,):
        module = OneScore(module)
    elif shape != (3, outputs):
        raise ValueError(f"3 rows gave shape {shape}, not {3, outputs}{axis_advice(module)}")
    return module.train()


def holding(
    module: nn.Module,
    state: dict[str, np.ndarray],
    name: str,
    base: Mapping[str, Fingerprint] | None = None,
) -> nn.Module:
    """Load a stored `state` into the module, and return it. `name` is what an error calls it.

    `base` has the fingerprints of the tensors that were not stored, which the module must have.
    """
    tensors = checked_base(as_written(module), base or {}, name)
    tensors |= {key: torch.tensor(array) for key, array in state.items()}
    try:
        as_written(module).load_state_dict(tensors)
    except RuntimeError as error:
        raise FlDpError(f"{name} no longer fits the stored weights. {error}") from error
    return module


def _describe_layer(name: str, layer: nn.Module) -> str:
    """Describe a layer by its class, its options such as a dropout rate, and its shapes."""
    options = {key: value for key, value in sorted(vars(layer).items()) if key[0] != "_"}
    shapes = [(*p.shape, p.requires_grad) for p in layer.parameters(recurse=False)]
    return plain_values([name, type(layer).__qualname__, options, shapes])


@contextmanager
def seeded(streams: Streams, purpose: str, device: str = "cpu") -> Iterator[None]:
    """Seed the global generators that layers on `device` draw from, and restore them afterwards.

    No other GPU is touched, since that would fail where PyTorch cannot use it.
    """
    seed = int(streams.key(purpose).view(np.uint64)[0])
    torch_device = torch.device(device)
    gpus = [torch_device.index or 0] if torch_device.type == "cuda" else []
    with GLOBAL_GENERATORS, torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def trainable(module: nn.Module) -> list[nn.Parameter]:
    """List the parameters that require a gradient, in the order of the flat weights."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class Wrapped:
    """A user's module as an `Architecture`. Buffers and frozen layers stay as first built.

    Making one tries the module on made-up rows, and records what the engines need to know:

    - `rows_apart` gives each row's gradient, and `vectorised` says whether it uses `vmap`.
    - `stack` is the built-in network that the module is equal to, if there is one.
    - `row_loss` is the user's loss, if one trains in place of the task's `loss`.
    - `ends_in` is "softmax" or "sigmoid" if the module gives probabilities where logits are due.
    """

    def __init__(self, model: Custom, features: Inputs, outputs: int, loss: Loss) -> None:
        self._model = model
        self._sizes = features, outputs
        self.shape = shape_of(features)
        self.loss = loss
        self.outputs = outputs
        classifies = loss == CROSS_ENTROPY
        with seeded(Streams(0), "constants"):
            self._module = model.construct(features, outputs)
            if isinstance(self._module, TwoScores) and not classifies:
                raise ValueError("it gives a row one score, and this task needs two")
            self.examples = Examples.of(self._module, self.shape)
            self.row_loss: RowLoss | None = None
            if model.loss is not None:
                self.row_loss = UserLoss.of(model.loss, self._module)
            needs_logits = classifies or getattr(loss, "takes_logits", False)
            self.ends_in = output_activation(self._module, self.examples) if needs_logits else ""
            if self.row_loss and not loss_gradients(self.row_loss, outputs).any():
                raise ValueError("training.loss has no gradient; one logit needs a binary loss")
            self.rows_apart = rows_apart(
                self._module,
                self.examples,
                loss=self.row_loss or TaskLoss(loss),
                tried_on=self.row_loss or trial_loss,
            )
            self.vectorised = isinstance(self.rows_apart, Vectorised)
            may_be_stack = self.vectorised and not self.row_loss and not self.examples.ids
            self.stack = dense_stack(self._module, self.shape, loss) if may_be_stack else None
        self.size = sum(parameter.numel() for parameter in trainable(self._module))

    @cached_property
    def trace(self) -> Trace:
        """The module's linear layers, dropouts and need of memory, from one forward pass."""
        with seeded(Streams(0), "constants"):
            return trace_module(self._module, self.examples)

    @cached_property
    def base(self) -> dict[str, Fingerprint]:
        """The fingerprints of the untrained tensors that a stored model leaves out, by name.

        Those are the ones that building the module again gives back, from a checkpoint or from
        the fixed seed. None is left out if they are small.
        """
        if not has_large_base(self._module):
            return {}
        with seeded(Streams(0), "constants"):
            rebuilt = self._model.construct(*self._sizes)
        return repeatable_base(as_written(self._module), as_written(rebuilt))

    @property
    def pickles_base(self) -> bool:
        """Whether each run stores a large frozen base after all, within its pickled module."""
        return isinstance(self._model.factory, Instance) and has_large_base(self._module)

    def require_known_ids(self, features: np.ndarray, name: str) -> None:
        """Raise `FlDpError` if the features hold an id or other value that the module refuses."""
        require_known_ids(self._module, torch.tensor(features).reshape(-1, *self.shape), name)

    def initial(self, streams: Streams) -> np.ndarray:
        """Build the module anew from the job's seed, and return its trainable weights, flat."""
        with seeded(streams, "initial"):
            fresh = self._model.construct(*self._sizes)
        return nn.utils.parameters_to_vector(trainable(fresh)).detach().numpy()

    def module(self) -> nn.Module:
        """Return a copy of the module as it was first built."""
        return copy.deepcopy(self._module)

    def thin_module(self) -> nn.Module:
        """Return a copy of the module to run. Where that is safe, it shares the frozen weights."""
        return thin_copy(self._module) if self.vectorised else self.module()

    def order(self) -> np.ndarray:
        """Return 0, 1, 2 and so on, since the flat weights are in the module's own order."""
        return np.arange(self.size)

    def holding(self, weights: torch.Tensor) -> nn.Module:
        """Return a `thin_module` that has these flat weights, on their device."""
        module = self.thin_module().to(weights.device)
        nn.utils.vector_to_parameters(weights.clone(), trainable(module))
        return module

    def scores(self, weights: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Compute the (rows, outputs) scores of (rows, features) with these flat weights."""
        return module_scores(self.holding(torch.tensor(weights)), self.shape, features)

    def export(self, weights: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return a description from which the module can be built again, and its `state_dict`.

        The description has the fingerprints of the `base`, which the `state_dict` lacks.
        """
        tensors = as_written(self.holding(torch.tensor(weights))).state_dict()
        state = {name: v.numpy().copy() for name, v in tensors.items() if name not in self.base}
        model = self._model
        described: dict[str, Any] = {
            "target": model.target,
            "arguments": model.arguments,
            "outputs": self.outputs,
        }
        if self.base:
            described["base"] = self.base
        if isinstance(model.factory, Instance):  # nothing could build it again by name
            described["pickled"] = cloudpickle.dumps(model.factory())
        return described, state


def module_scores(module: nn.Module, shape: tuple[int, ...], features: np.ndarray) -> np.ndarray:
    """Score flat rows with a module that takes rows of `shape`.

    If a module that takes ids fails, the error names the id that it refused.
    """
    rows = torch.tensor(features).reshape(-1, *shape)
    try:
        return tensor_scores(module, rows).numpy()
    except (IndexError, RuntimeError):
        if Examples.of(module, shape).ids:
            require_known_ids(module, rows, "The inputs")
        raise


@torch.no_grad()
def tensor_scores(module: nn.Module, features: torch.Tensor) -> torch.Tensor:
    """Put the module in evaluation mode, and score the rows a chunk at a time."""
    chunks = features.split(rows_at_a_time(module, features.shape[1:]))
    with GLOBAL_GENERATORS:  # a module may draw in evaluation too
        return torch.cat([torch.atleast_2d(module.eval()(chunk)) for chunk in chunks])
