"""The inputs that a job adds to a table's own: an additive model's curves, and encoded columns."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.embedding import Embedding, items_in, vectors_of
from fl_dp.data.encoding.knots import with_knots
from fl_dp.data.reading import cells
from fl_dp.data.settings import listed
from fl_dp.data.splitting.people import units_of
from fl_dp.errors import require
from fl_dp.identity import digest
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.models.additive import Additive
from fl_dp.runner.embedding_cache import cached_vectors, content_keys
from fl_dp.tracking.store import Store

_LENGTH = 5.0  # of an encoded column's inputs, on average; chosen on validation rows of text


def knots_for(setup: Setup, rows: int, count_clients: Callable[[], int]) -> int:
    """How many knots the job's model gives a number; 0 unless it is additive."""
    job, noise = setup.job, 0.0
    if not isinstance(job.model, Additive):
        return 0
    if setup.assembly.private and job.model.knots == "auto":
        from fl_dp.accounting.gaussian import multiplier

        clients = count_clients()
        epsilon = 1.0 if job.privacy.noise_multiplier else job.privacy.epsilon
        shares = job.trust.among(clients).sharing(clients).whole
        noise = multiplier(epsilon, job.privacy.delta) * shares
    return job.model.knots_for(rows, noise)


def with_curves(
    setup: Setup, data: Dataset, knots: int, estimator: PrivateSchema | None
) -> Dataset:
    if not knots:
        return data
    readable = setup.schema.schema != "declared" and not estimator
    unread = list(setup.source.bounds) if readable else None
    return with_knots(data, knots, setup.schema.knots or {}, unread)


def with_embeddings(setup: Setup, data: Dataset, estimator: PrivateSchema | None) -> Dataset:
    """The encoded columns come after the table's own inputs. Arrays are replaced by theirs."""
    if not setup.encodes:
        return data
    columns, embeddings, contents = _columns(setup, data), [], []
    splits = data.train, data.test
    parts = [[] if data.encoding.block else [np.asarray(rows.features)] for rows in splits]
    for column, (encoder, items) in columns.items():
        keys, name = content_keys(encoder, items), column or "the inputs"
        if encoder["kind"] == "hashed":
            vectors = vectors_of(encoder, items, name)
        else:
            vectors = cached_vectors(Store.at(setup.tracking.uri), encoder, items, keys, name)
        contents.append(digest(keys, encoder.get("revision")))
        both = np.split(vectors, [len(data.train)])
        centre = _centre(
            setup, data, both[1], estimator, 1 / len(columns), f"{column} {contents[-1]}"
        )
        # The vectors have a length of 1, so their spread follows from their mean.
        scale = math.sqrt(max(1 - centre @ centre, 0.01)) / _LENGTH
        embeddings.append(Embedding(column, encoder, tuple(centre.tolist()), scale))
        for own, some in zip(parts, both, strict=True):
            own.append(embeddings[-1].standardised(some))
    train, test = (
        replace(rows, features=np.hstack(own)) for rows, own in zip(splits, parts, strict=True)
    )
    encoding = replace(data.encoding, embeddings=tuple(embeddings))
    return replace(data, train=train, test=test, encoding=encoding, encoded=digest(contents))


def _columns(setup: Setup, data: Dataset) -> dict[str, tuple[dict[str, Any], list[Any]]]:
    """Each column's encoder, and its training and then its held-out items."""
    schema, encoder = setup.schema, setup.encoder
    if block := data.encoding.block:
        rows = (
            np.concatenate([data.train.features, data.test.features]) * block.scale + block.centre
        )
        advice = f"it takes arrays of images, and a row here has the shape {block.shape}."
        require(len(block.shape) in (2, 3), "encoder", "pretrained", advice)
        return {"": (encoder.of_images(False), list(rows.reshape(-1, *block.shape)))}
    advice = "name the columns to encode, in dataset.text or dataset.images."
    require(listed(schema.text) or listed(schema.images), "encoder", "pretrained", advice)
    path, found = Path(setup.source.path or ".").expanduser(), {}
    for setting in ("text", "images"):
        for name in listed(getattr(schema, setting)):
            own = encoder.of_text() if setting == "text" else encoder.of_images(bool(schema.text))
            column = cells.find(name, list(data.cells), f"dataset.{setting}")
            both = pd.concat([data.cells[column], data.held_out_cells[column]])
            found[str(column)] = own, items_in(both, own, path if path.is_dir() else path.parent)
    return found


def _centre(
    setup: Setup,
    data: Dataset,
    held_out: np.ndarray,
    estimator: PrivateSchema | None,
    share: float,
    stream: str,
) -> np.ndarray:
    if setup.schema.schema == "declared":
        return np.zeros(held_out.shape[1])
    if estimator:
        units = pd.Series(units_of(data.held_out_cells, data.kept_whole, data.person))
        return estimator.mean(held_out[~units.duplicated().to_numpy()], share, stream)
    return held_out.sum(axis=0, dtype=float) / max(held_out.any(axis=1).sum(), 1)
