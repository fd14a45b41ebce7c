"""Which rows a user's module takes: any numbers, or only ids, as for an `Embedding`.

That is found from the module and made-up rows, so no private row decides how the others are read.
"""

from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fl_dp.errors import FlDpError, first_line
from fl_dp.streams import GLOBAL_GENERATORS

_IDS = range(1, 4), range(2)  # 0 is often padding, and a module may fail on padding alone


@dataclass(frozen=True)
class Examples:
    """Made-up rows on which a module can be tried. Like all rows, they are float32."""

    shape: tuple[int, ...]
    ids: range | None = None

    @classmethod
    def of(cls, module: nn.Module, shape: tuple[int, ...]) -> "Examples":
        """The first kind on which the module's scores are finite; else ordinary numbers."""
        with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for kind in (cls(shape, ids) for ids in (None, *_IDS)):
                rows = kind.draw(8, scale=4)
                if kind.ids:
                    rows[0] = kind.ids[-1]
                if isinstance(found := _tried(module, rows), Tensor) and found.isfinite().all():
                    return kind
        return cls(shape)

    def draw(self, count: int, scale: float = 1) -> Tensor:
        """Rows from PyTorch's global generator. `scale` does not apply to ids."""
        if self.ids:
            return torch.randint(self.ids.start, self.ids.stop, (count, *self.shape)).float()
        return scale * torch.randn(count, *self.shape)


@torch.no_grad()
def first_scores(module: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """The scores of three rows. A module that asks for integers has its rows cast from now on."""
    try:
        return module.eval()(torch.ones(3, *shape))
    except (RuntimeError, IndexError) as error:
        if "long" not in str(error).lower():  # as PyTorch calls the type, wherever it wants indices
            raise
    module.register_forward_pre_hook(_as_integers)
    return module(torch.ones(3, *shape))


def _as_integers(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A fraction becomes -1, which an embedding refuses. `vmap` could not follow an `if`."""
    return tuple(torch.where(rows == rows.long(), rows.long(), -1) for rows in inputs)


@torch.no_grad()
def _tried(module: nn.Module, rows: Tensor) -> Tensor | Exception:
    """A copy's scores, or what it raised."""
    try:
        with GLOBAL_GENERATORS:
            return deepcopy(module).eval()(rows.clone())
    except Exception as error:  # a module may raise anything
        return error


def require_known_ids(module: nn.Module, rows: Tensor, name: str) -> None:
    """Try the module on the rows that hold each input's extremes, and name a value that fails."""
    flat = rows.flatten(1)
    extremes = torch.cat([flat.argmin(0), flat.argmax(0), flat.frac().abs().argmax(0)])
    for some in rows[extremes.unique()].split(32):
        if isinstance(error := _tried(module, some), Exception):
            tables = (t for t in module.modules() if isinstance(t, nn.Embedding | nn.EmbeddingBag))
            sizes = " or ".join(dict.fromkeys(f"{t.num_embeddings:,}" for t in tables))
            limit = f", below the embedding's size ({sizes})" if sizes else ""
            raise FlDpError(
                f"{name} hold {_culprit(module, some)}, on which the model fails "
                f"({first_line(error)}). Ids must be whole numbers from 0{limit}."
            ) from error


def _culprit(module: nn.Module, rows: Tensor) -> str:
    """A value that makes a row of ones fail."""
    failing = next((r for r in rows if isinstance(_tried(module, r[None]), Exception)), rows[0])
    for value in failing.unique():
        alone = torch.where(failing == value, value, 1.0)
        if isinstance(_tried(module, alone[None]), Exception):
            return f"the value {value:.8g}"
    return f"a row of values from {failing.min():.8g} to {failing.max():.8g}"
