"""The randomness that is spent on a table before training: its split, and its schema's noise.

With `seed=null`, both follow from the store's key. A job that is resumed, or run again, then gets
the same split and the same encoding, and releases nothing new.
"""

from dataclasses import replace

from fl_dp.config.jobs.setup import PATHS, Setup
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.encoder_settings import Tokens
from fl_dp.federated.trust import Trust
from fl_dp.identity import is_users
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.methods.release_schema import ReleaseSchema
from fl_dp.streams import LastingSecret, Secret, Streams
from fl_dp.tracking.formats import has_unfinished_earlier_job
from fl_dp.tracking.secret import keyed
from fl_dp.tracking.store import Store

_SHARE_OF_MEANS = 0.5  # of the precision, where columns of text or images need their centres
# The params that can differ between a stored run and its job, before the table has been read.
_UNSETTLED = *PATHS, "device", "engine", "nodes", "privacy.delta", "dataset.task"


def estimates_schema(setup: Setup) -> bool:
    """Whether the job finds anything of its schema through noise.

    With a declared schema and a secret split, that can be a column's notation or a group's name.
    """
    schema, assembly = setup.schema, setup.assembly
    wanted = schema.schema == "private" or (schema.schema == "declared" and schema.split == "coins")
    return wanted and assembly.private and "epsilon" in assembly.reads


def schema_estimator(setup: Setup) -> PrivateSchema | None:
    """Return an estimator that asks the held-out rows alone, or None if the job needs none."""
    if not estimates_schema(setup):
        return None
    job, schema = setup.job, setup.schema
    least = _least_epsilon(setup)
    cost = schema.schema_share * least, schema.schema_share * job.privacy.delta, _neighbours(setup)
    has_vectors = bool(schema.images) if isinstance(setup.encoder, Tokens) else setup.encodes
    for_means = _SHARE_OF_MEANS if has_vectors and schema.schema == "private" else 0.0

    reading = {key: text for key, text in setup.identifying.items() if key.startswith("dataset")}
    spending = (cost, for_means) if for_means else (cost,)
    streams = table_streams(setup, "schema", reading, *spending)
    if streams.secret and not _began_before_noise_was_named_by_value(setup):
        streams = Streams(LastingSecret(streams.seed))
    return PrivateSchema(*cost, streams, for_means)


def job_estimator(setup: Setup) -> PrivateSchema | None:
    """Return the estimator of a job that trains here, which may be the one for releases."""
    held_out_only = schema_estimator(setup)
    if not (held_out_only and setup.schema.asks_all_rows):
        return held_out_only
    job, assembly, streams = setup.job, setup.assembly, held_out_only.streams
    # Only noise that composes jointly with the schema's leaves training most of its budget.
    is_plain = assembly.clips and not is_users(type(job.mechanism))
    is_gaussian = assembly.parts.estimator or (is_plain and job.privacy.composes_jointly)
    nodes = job.nodes if is_gaussian and assembly.unit != "client" else 0
    trust = job.trust if assembly.steps_together else Trust()
    if job.seed is not None:  # so that a study's seeds show how much this noise matters
        streams = Streams(job.seed if job.setup_seed is None else job.setup_seed)
    elif isinstance(streams.seed, LastingSecret):
        # Other clients or another trust give another estimate, which must not share its secret.
        named = table_streams(setup, "all rows", str(streams.seed), nodes, repr(trust))
        streams = Streams(LastingSecret(named.seed))
    else:  # the job goes on from an earlier release's checkpoint
        return held_out_only
    return ReleaseSchema(
        epsilon=_least_epsilon(setup),
        delta=job.privacy.delta,
        neighbours=held_out_only.neighbours,
        streams=streams,
        for_means=held_out_only.for_means,
        share=setup.schema.schema_share,
        nodes=nodes,
        trust=trust,
        centres_declared=setup.schema.schema == "private",
    )


def with_schema_cost(setup: Setup, estimator: PrivateSchema | None, data: Dataset) -> Setup:
    """Put what the estimator spent on this table in the job's ledger."""
    if not estimator:
        return setup
    entries = [estimator.entry]
    if isinstance(estimator, ReleaseSchema) and data.schema_share:
        entries.append(estimator.training_entry(data.schema_share))
    spent = (replace(entry, unit=setup.assembly.unit) for entry in entries)
    return replace(setup, job=replace(setup.job, earlier=(*setup.job.earlier, *spent)))


def _least_epsilon(setup: Setup) -> float:
    """The budget of a row that may be any client's."""
    return min([setup.job.privacy.epsilon, *setup.job.privacy.budgets.values()])


def table_streams(setup: Setup, *purpose: object) -> Streams:
    """The streams for what is decided about a table, alike in all the jobs that read it so."""
    if setup.job.seed is not None:
        return Streams(setup.source.split_seed)
    return Streams(Secret.from_bytes(keyed(Store.at(setup.tracking.uri), *purpose)))


def _neighbours(setup: Setup) -> str:
    """How the rows that the estimator reads can differ between two neighbouring tables.

    It reads one row of each held-out client or person. If ε protects less than that, then blanking
    a row lets another take its place.
    """
    if setup.schema.hold_out == "clients":
        gives_one_row = "client"
    elif setup.schema.person is not None:
        gives_one_row = "person"
    else:
        return setup.job.mechanism.neighbours
    return setup.job.mechanism.neighbours if gives_one_row == setup.assembly.unit else "replace"


def _began_before_noise_was_named_by_value(setup: Setup) -> bool:
    """Whether an earlier release left a checkpoint of this job, which needs the same schema."""
    params = {key: text for key, text in setup.params.items() if key not in _UNSETTLED}
    store = Store.at(setup.tracking.uri, str(setup.tracking.experiment))
    return has_unfinished_earlier_job(store, params)
