"""Each row's part of a user's query, computed so that no call of its `answer` sees two rows.

The query is first tried on invented rows. So whether it is refused, and the shape of its answer,
never depend on a private row.
"""

import inspect
import warnings
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fl_dp.arrays import Array, beside, cast, fetch, namespace
from fl_dp.data.dataset import Split
from fl_dp.errors import FallbackWarning, FlDpError, first_line
from fl_dp.gate.query import Arrays, Histogram, Query
from fl_dp.gate.rows import ScoredRows

_ROWS_WORTH_VMAP = 5000  # with fewer, a loop is quicker than importing PyTorch
_LEAST_SCALE = 1e-9  # of a part, whose bound is about 1
_ROWS_TO_TRY = 64
_kinds_tried: set[type] = set()


class RowByRow:
    """A query that has been shown to be a sum over rows, and that is given one row at a time."""

    def __init__(self, query: Query, public: Arrays, rows: ScoredRows) -> None:
        """Of the `rows`, it reads only their number and the shapes of their columns."""
        self._query, self._public, self._name = query, public, type(query).__name__
        self._takes_public = len(inspect.signature(query.answer).parameters) > 1
        self._invented = invented = _invented_like(rows)
        parts = [self._answer(invented[place : place + 1]) for place in range(len(invented))]
        if len({getattr(part, "shape", None) for part in parts} - {None}) != 1:
            raise FlDpError(
                f"{self._name}.answer must return an array of one shape, whatever the rows"
            )
        self._zero = namespace(parts[0]).zeros_like(cast(parts[0], "float64"))
        of_each = namespace(parts[0]).stack(parts)
        if not _are_close(self._answer(invented), of_each.sum(axis=0), abs(1.0 * of_each).sum(0)):
            raise FlDpError(
                f"{self._name}.answer must be a sum over the rows, since each row's part is "
                "clipped by itself. Return sums or counts of a fixed shape, and divide the noisy "
                "answers"
            )
        self._uses_vmap = len(rows) >= _ROWS_WORTH_VMAP and self._vmap_agrees(of_each)

    def parts(self, rows: ScoredRows) -> Array:
        """Each row's part, as (rows, ...). A row for which `answer` fails adds zero."""
        if self._uses_vmap:
            try:
                return self._under_vmap(rows)
            except Exception:  # some row makes it fail, and the loop will leave that one out
                self._uses_vmap = False
        parts = [self._part_or_zero(rows[place : place + 1]) for place in range(len(rows))]
        return namespace(self._zero).stack(parts)

    def _answer(self, rows: ScoredRows, public: Arrays | None = None) -> Array:
        arguments: Any = (public or self._public,) if self._takes_public else ()
        return self._query.answer(rows, *arguments)

    def _part_or_zero(self, row: ScoredRows) -> Array:
        try:
            return cast(self._answer(row), "float64").reshape(self._zero.shape)
        except Exception as error:  # to stop here would tell that there is such a row
            _warn(f"{self._name}.answer fails for some rows ({type(error).__name__}), which add 0.")
            return self._zero

    def _vmap_agrees(self, of_each: Array) -> bool:
        """Under vmap the arrays are PyTorch's, and some of its functions differ from NumPy's."""
        try:
            if _are_close(self._under_vmap(self._invented), of_each, abs(1.0 * of_each).mean(0)):
                return True
            reason = "PyTorch gives other numbers than NumPy"
        except Exception as error:  # a user's code may raise anything
            reason = first_line(error)
        _warn(f"vmap cannot follow {self._name}.answer ({reason}), so it runs in a loop.")
        return False

    def _under_vmap(self, rows: ScoredRows) -> Array:
        """Each row's part from `torch.func.vmap`, which keeps rows apart as a loop does."""
        import torch

        needed = set()

        def recorded(name: str) -> Any:
            needed.add(name)
            return self._invented.column(name)[:1]

        def of_one_row(columns: dict[str, Array]) -> Array:
            public = {key: torch.as_tensor(array) for key, array in self._public.items()}
            return self._answer(replace(rows, column=columns.__getitem__, count=1), public)

        self._answer(replace(rows, column=recorded, count=1))
        columns = {name: torch.as_tensor(rows.column(name))[:, None] for name in needed}
        parts = torch.func.vmap(of_one_row)(columns)
        return parts.numpy() if namespace(self._zero) is np else parts


def require_rows_apart(query: Query, public: Arrays, rows: object) -> None:
    """Refuse a built-in query whose rows' parts differ when it is given the rows together.

    Each kind of query is tried once in a process, and only on the host, so that no device waits.
    """
    if type(query) in _kinds_tried or not isinstance(rows, ScoredRows):
        return
    if any(namespace(array) is not np for array in (rows.labels, *public.values())):
        return

    def parts(some: ScoredRows) -> np.ndarray:
        if isinstance(query, Histogram):
            return query.cells(some, public)[0]
        return query.contributions(some, public)

    invented = _invented_like(rows)
    apart = np.concatenate([parts(invented[place : place + 1]) for place in range(len(invented))])
    # A part that is zero but for rounding has no size of its own by which to judge a difference.
    usual_size = np.maximum(abs(1.0 * apart).mean(axis=0), _LEAST_SCALE)
    scale = 0 if isinstance(query, Histogram) else usual_size
    if len(apart) != len(invented) or not _are_close(parts(invented), apart, scale):
        raise FlDpError(
            f"{type(query).__name__} must give one part for each row, which depends on that row "
            "alone. Use no sum, mean or order over the rows"
        )
    _kinds_tried.add(type(query))


def _invented_like(rows: ScoredRows) -> ScoredRows:
    """Random rows of every class and group, whose columns have the shapes of these rows'."""
    generator = np.random.default_rng(0)
    labels = generator.permutation(_ROWS_TO_TRY) % rows.class_count
    groups = generator.permutation(_ROWS_TO_TRY) % max(rows.group_count, 1)

    def numbers_like(array: Array) -> np.ndarray:
        return generator.random((_ROWS_TO_TRY, *array.shape[1:]), np.float32)

    @cache
    def column(name: str) -> Any:
        real = rows.column(name)
        if isinstance(real, Split):
            values = None if real.values is None else numbers_like(real.values)
            return Split(numbers_like(real.features), labels, groups, values)
        if name in ("labels", "groups"):
            return beside(real, labels if name == "labels" else groups)
        return beside(real, 4 * numbers_like(real) - 2 if name == "scores" else numbers_like(real))

    return replace(rows, column=column, count=_ROWS_TO_TRY, size=rows.size or _ROWS_TO_TRY)


def _are_close(first: Array, second: Array, scale: Array) -> bool:
    """Whether two arrays differ by a thousandth of `scale` at most, where the second is finite."""
    first, second, scale = (np.asarray(array, float) for array in fetch([first, second, scale]))
    return first.shape == second.shape and not (abs(first - second) > 1e-3 * scale).any()


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=1)
