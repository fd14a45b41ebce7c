"""The randomness that is spent on a table before training: its split, and its schema's noise.

With `seed=null`, both follow from the store's key. A job that is resumed, or run again, then gets
the same split and the same encoding, and releases nothing new.
"""

from fl_dp.config.jobs.setup import PATHS, Setup
from fl_dp.methods.private_schema import PrivateSchema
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
    """The job's estimator, with its budget and its noise, if it has one."""
    if not estimates_schema(setup):
        return None
    job, schema = setup.job, setup.schema
    least = min([job.privacy.epsilon, *job.privacy.budgets.values()])  # a row may be any client's
    cost = schema.schema_share * least, schema.schema_share * job.privacy.delta, _neighbours(setup)
    for_means = _SHARE_OF_MEANS if setup.encodes and schema.schema == "private" else 0.0

    reading = {key: text for key, text in setup.identifying.items() if key.startswith("dataset")}
    spending = (cost, for_means) if for_means else (cost,)
    streams = table_streams(setup, "schema", reading, *spending)
    if streams.secret and not _began_before_noise_was_named_by_value(setup):
        streams = Streams(LastingSecret(streams.seed))
    return PrivateSchema(*cost, streams, for_means)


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
