"""The randomness that is spent on a table before training: its split, and its schema's noise."""

from fl_dp.config.jobs.setup import Setup
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.streams import Secret, Streams
from fl_dp.tracking.secret import keyed
from fl_dp.tracking.store import Store


def schema_estimator(setup: Setup) -> PrivateSchema | None:
    """With `seed=null` its noise follows from the store's key, so that a job that is resumed, or
    run again, gets the same encoding and releases nothing new."""
    job, schema, assembly = setup.job, setup.schema, setup.assembly
    wanted = schema.schema == "private" or (schema.schema == "declared" and schema.split == "coins")
    if not (wanted and assembly.private and "epsilon" in assembly.reads):
        return None
    least = min([job.privacy.epsilon, *job.privacy.budgets.values()])  # a row may be any client's
    # Each client or person gives one row. If ε protects less, another row may take its place.
    gives = (
        "client" if schema.hold_out == "clients" else "person" if schema.person is not None else ""
    )
    neighbours = "replace" if gives not in ("", assembly.unit) else job.mechanism.neighbours
    cost = schema.schema_share * least, schema.schema_share * job.privacy.delta, neighbours
    reading = {k: text for k, text in setup.identifying.items() if k.startswith("dataset")}
    for_means = 0.5 if setup.encodes and schema.schema == "private" else 0.0
    purpose = (cost, for_means) if for_means else (cost,)
    return PrivateSchema(*cost, table_streams(setup, "schema", reading, *purpose), for_means)


def table_streams(setup: Setup, *purpose: object) -> Streams:
    """For what is decided about a table before training, alike in all the jobs that read it so."""
    if setup.job.seed is not None:
        return Streams(setup.source.split_seed)
    return Streams(Secret.from_bytes(keyed(Store.at(setup.tracking.uri), *purpose)))
