"""The inputs that a job adds to a table's own: an additive model's curves, and encoded columns."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.embedding import Embedding, explained, image_folder, items_in, probe_of
from fl_dp.data.encoding.encoder_settings import Tokens
from fl_dp.data.encoding.encoders import (
    VERSION,
    about_cuts,
    differs_from_version_1,
    encode,
    largest_id,
)
from fl_dp.data.encoding.knots import with_knots
from fl_dp.data.encoding.sparse import Features, in_pieces, nonzero_rows, side_by_side
from fl_dp.data.reading import cells
from fl_dp.data.settings import listed
from fl_dp.data.splitting.people import units_of
from fl_dp.errors import FlDpError, require
from fl_dp.identity import digest
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.models.additive import Additive
from fl_dp.runner.embedding_cache import cached_vectors, content_keys
from fl_dp.tracking.store import Store

_LENGTH = 5.0  # of an encoded column's inputs, on average; chosen on validation rows of text
_PROBE_DECIMALS = 5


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
    """The data with the inputs of a curve through so many knots, for each column of numbers."""
    if not knots:
        return data
    readable = setup.schema.schema != "declared" and not estimator
    unread = list(setup.source.bounds) if readable else None
    is_balanced = isinstance(model := setup.job.model, Additive) and model.balance
    return with_knots(data, knots, setup.schema.knots or {}, unread, is_balanced)


def with_embeddings(setup: Setup, data: Dataset, estimator: PrivateSchema | None) -> Dataset:
    """The data with the vectors of its texts and images, which come after its other inputs.

    Where the rows are arrays, their vectors take their place.
    """
    if not setup.encodes:
        return data
    columns = [_encoded(setup, data, name, *read) for name, read in _columns(setup, data).items()]
    contents = [column.content for column in columns]

    names = [f"{column.name} {column.content}" for column in columns]
    has_secret_noise = estimator and estimator.streams.secret and setup.schema.schema == "private"
    if has_secret_noise:  # or equal centres would tell that a setting changed no row's vector
        names = [f"{name} {digest(c.encoder)}" for name, c in zip(names, columns, strict=True)]
    held_out = {
        name: column.vectors[len(data.train) :]
        for name, column in zip(names, columns, strict=True)
        if column.encoder["kind"] != "tokens"  # ids are not centred
    }
    centres = dict(zip(held_out, _centres(setup, data, held_out, estimator), strict=True))
    embeddings = []
    for name, column in zip(names, columns, strict=True):
        centre, scale = np.zeros(column.vectors.shape[1]), 1.0
        if name in centres:
            centre = centres[name]
            # The vectors have a length of 1, so their spread follows from their mean.
            scale = math.sqrt(max(1 - float(centre @ centre), 0.01)) / _LENGTH
        probe = tuple(column.probe.astype(float).round(_PROBE_DECIMALS).tolist())
        embeddings.append(
            Embedding(column.name, column.encoder, tuple(centre.tolist()), scale, probe)
        )
        if has_secret_noise:  # another noisy centre makes another job
            contents.append(digest(embeddings[-1].centre))

    def widened(rows: Split, span: slice) -> Split:
        blocks = [] if data.encoding.block else [rows.features]
        for embedding, column in zip(embeddings, columns, strict=True):
            blocks.append(embedding.standardised(column.vectors[span]))
        return replace(rows, features=side_by_side(blocks))

    return replace(
        data,
        train=widened(data.train, slice(len(data.train))),
        test=widened(data.test, slice(len(data.train), None)),
        encoding=replace(data.encoding, embeddings=tuple(embeddings)),
        encoded=digest(contents),
        notes=(*data.notes, *(note for column in columns for note in column.notes)),
    )


def require_tokens_fit(data: Dataset, model: Any) -> None:
    """Refuse a module that fails on the tokenizer's largest id, or on the inputs beside the ids.

    It is tried on a made-up row, so that no text decides whether a job runs.
    """
    row, start = np.full((1, data.width), 0.5, np.float32), data.width
    for embedding in reversed(data.encoding.embeddings):
        start -= embedding.width
        if embedding.gives_ids:
            row[0, start : start + embedding.width] = largest_id(embedding.encoder)
    try:
        model.require_known_ids(row, "The inputs of encoder=tokens")
    except FlDpError as error:
        advice = "Name the model's own tokenizer in encoder.name."
        if data.encoding.features:
            advice += " The other columns come before the ids; dataset.features=[] drops them."
        raise FlDpError(f"{error} {advice}") from error


class _Encoded(NamedTuple):
    """A column's vectors, for its training rows and then its held-out ones."""

    name: str
    encoder: dict[str, Any]
    vectors: Features
    probe: np.ndarray
    content: str  # a digest that changes whenever the vectors do
    notes: list[str]


def _encoded(
    setup: Setup, data: Dataset, column: str, encoder: dict[str, Any], items: list[Any]
) -> _Encoded:
    keys, name = content_keys(encoder, items), column or "the inputs"
    unreadable: list[str] | None = [] if data.sealed else None  # one row must not stop a release
    with explained(encoder, column):
        probe = probe_of(encoder)
        if encoder["kind"] in ("hashed", "tokens"):
            vectors = encode(encoder, items)
        else:
            store, distinct = Store.at(setup.tracking.uri), dict(zip(keys, items, strict=True))
            by_key = cached_vectors(store, encoder, probe, distinct, name, unreadable)
            vectors = np.stack([by_key[key] for key in keys])
        # A job keeps its id if the later rules change none of its vectors.
        version = [VERSION] if differs_from_version_1(encoder, items) else []
        notes = [f"{name}: {cuts}"] if (cuts := about_cuts(encoder, items)) else []
    if unreadable:
        count = sum(len(item) > 0 for item in items) - nonzero_rows(vectors).sum()
        notes.append(f"{name}: {count:,} image(s) count as empty cells; {unreadable[0]}")
    content = digest(keys, encoder.get("revision"), *version)
    return _Encoded(column, encoder, vectors, probe, content, notes)


def _columns(setup: Setup, data: Dataset) -> dict[str, tuple[dict[str, Any], list[Any]]]:
    """Each column's encoder, and its training and then its held-out items."""
    schema, encoder = setup.schema, setup.encoder
    if isinstance(encoder, Tokens):
        advice = "name the column of text, in dataset.text."
        require(listed(schema.text), "encoder", "tokens", advice)
        advice = "it gives ids, which need a module that looks them up; set model=custom."
        require(setup.custom_model, "encoder", "tokens", advice)
    if block := data.encoding.block:
        rows = (
            np.concatenate([data.train.features, data.test.features]) * block.scale + block.centre
        )
        advice = f"it takes arrays of images, and a row here has the shape {block.shape}."
        require(len(block.shape) in (2, 3), "encoder", "pretrained", advice)
        return {"": (encoder.of_images(False), list(rows.reshape(-1, *block.shape)))}
    advice = "name the columns to encode, in dataset.text or dataset.images."
    require(listed(schema.text) or listed(schema.images), "encoder", "pretrained", advice)
    folder, columns = image_folder(setup.source.path), {}
    for setting in ("text", "images"):
        for name in listed(getattr(schema, setting)):
            chosen = (
                encoder.of_text() if setting == "text" else encoder.of_images(bool(schema.text))
            )
            column = cells.find(name, list(data.cells), f"dataset.{setting}")
            both = pd.concat([data.cells[column], data.held_out_cells[column]])
            columns[str(column)] = chosen, items_in(both, chosen, folder)
    return columns


def _centres(
    setup: Setup, data: Dataset, held_out: dict[str, Features], estimator: PrivateSchema | None
) -> list[np.ndarray]:
    """The mean of each column's held-out vectors, as far as `dataset.schema` lets them be read."""
    if setup.schema.schema == "declared" or not held_out:
        return [np.zeros(vectors.shape[1]) for vectors in held_out.values()]
    if estimator:
        units = pd.Series(units_of(data.held_out_cells, data.kept_whole, data.person))
        firsts = ~units.duplicated().to_numpy()
        return estimator.means({name: vectors[firsts] for name, vectors in held_out.items()})
    return [_mean_of_filled(vectors) for vectors in held_out.values()]


def _mean_of_filled(vectors: Features) -> np.ndarray:
    total = np.sum([piece.sum(axis=0, dtype=float) for piece in in_pieces(vectors)], axis=0)
    return total / max(nonzero_rows(vectors).sum(), 1)
