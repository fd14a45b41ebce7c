"""Which rows a user's module takes: any numbers, or only ids, as for an `Embedding`.

That is found from the module and made-up rows, so no private row decides how the others are read.
"""

from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fl_dp.errors import FlDpError, first_line
from fl_dp.streams import GLOBAL_GENERATORS

# Ids from 1 are tried first, since 0 is often padding, and a module may fail on padding alone.
_ID_RANGES = range(1, 4), range(2)


@dataclass(frozen=True)
class Examples:
    """A source of made-up rows on which a module can be tried. Like all rows, they are float32."""

    shape: tuple[int, ...]
    ids: range | None = None  # the ids to draw, or None if the module takes any numbers

    @classmethod
    def of(cls, module: nn.Module, shape: tuple[int, ...]) -> "Examples":
        """Find which kind of row the module takes, by trying ordinary numbers and then ids.

        The first kind that gives finite scores is chosen. If none does, it is ordinary numbers.
        """
        with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for kind in (cls(shape, ids) for ids in (None, *_ID_RANGES)):
                rows = kind.draw(8, scale=4)
                if kind.ids:
                    rows[0] = kind.ids[-1]
                scores = _scores_or_error(module, rows)
                if isinstance(scores, Tensor) and scores.isfinite().all():
                    return kind
        return cls(shape)

    def draw(self, count: int, scale: float = 1) -> Tensor:
        """Draw `count` rows from PyTorch's global generator. `scale` does not apply to ids."""
        if self.ids:
            return torch.randint(self.ids.start, self.ids.stop, (count, *self.shape)).float()
        return scale * torch.randn(count, *self.shape)


@torch.no_grad()
def first_scores(module: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """Run the module on three rows of ones, and return their scores.

    If it fails for want of integers, it gets a hook that casts all its later inputs to them.
    """
    try:
        return module.eval()(torch.ones(3, *shape))
    except (RuntimeError, IndexError) as error:
        # Wherever PyTorch wants indices, its error names the type "long".
        if "long" not in str(error).lower():
            raise
    module.register_forward_pre_hook(_as_integers)
    return module(torch.ones(3, *shape))


def _as_integers(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Cast a module's inputs to integers, as a forward pre-hook.

    A fraction becomes -1, which an embedding refuses. Raising here would take an `if` on a value,
    which `vmap` cannot follow.
    """
    return tuple(torch.where(rows == rows.long(), rows.long(), -1) for rows in inputs)


@torch.no_grad()
def _scores_or_error(module: nn.Module, rows: Tensor) -> Tensor | Exception:
    """Run a copy of the module on the rows, and return its scores or the error that it raised."""
    try:
        with GLOBAL_GENERATORS:
            return deepcopy(module).eval()(rows.clone())
    except Exception as error:  # a module may raise anything
        return error


def require_known_ids(module: nn.Module, rows: Tensor, name: str) -> None:
    """Raise `FlDpError` if the rows hold a value that the module refuses, such as an unknown id.

    Only the rows with an input's least, greatest or most fractional value are tried. `name` is what
    the error calls the rows.
    """
    flat = rows.flatten(1)
    extremes = torch.cat([flat.argmin(0), flat.argmax(0), flat.frac().abs().argmax(0)])
    for batch in rows[extremes.unique()].split(32):
        if isinstance(error := _scores_or_error(module, batch), Exception):
            tables = (
                layer
                for layer in module.modules()
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            )
            sizes = " or ".join(dict.fromkeys(f"{table.num_embeddings:,}" for table in tables))
            limit = f", below the embedding's size ({sizes})" if sizes else ""
            raise FlDpError(
                f"{name} hold {_describe_failing_value(module, batch)}, on which the model fails "
                f"({first_line(error)}). Ids must be whole numbers from 0{limit}."
            ) from error


def _describe_failing_value(module: nn.Module, rows: Tensor) -> str:
    """Name a value in the rows that makes the module fail when all other inputs are one."""

    def fails(row: Tensor) -> bool:
        return isinstance(_scores_or_error(module, row[None]), Exception)

    failing = next(filter(fails, rows), rows[0])
    for value in failing.unique():
        if fails(torch.where(failing == value, value, 1.0)):
            return f"the value {value:.8g}"
    return f"a row of values from {failing.min():.8g} to {failing.max():.8g}"
