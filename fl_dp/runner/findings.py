"""What a user should know before training: about the data, and about what the settings imply."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fl_dp.config.jobs.guarantee import faults, guarantee_of
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.tune import Trial
from fl_dp.data.checks import about_people, lost_categories, warnings_about
from fl_dp.data.dataset import Dataset
from fl_dp.data.names import first_few
from fl_dp.data.reading import cells
from fl_dp.data.source import Source
from fl_dp.engines.select import Request, gpus, tensor_obstacle
from fl_dp.evaluation.chance import GroupSizes
from fl_dp.federated.automatic import CLIP_NORM, RATE
from fl_dp.federated.averaging import Averaging
from fl_dp.identity import is_users
from fl_dp.models.interface import Architecture
from fl_dp.tasks.task import Task, shares_in_words


class Finding(NamedTuple):
    """One thing to tell the user."""

    text: str
    # A report repeats a warning. One that tells of training rows is private, and is never stored.
    kind: Literal["note", "warning", "private warning"] = "note"


def of_table(setup: Setup, data: Dataset, expanded: Dataset) -> Iterator[Finding]:
    """Describe a table as it was loaded. `expanded` also has the job's curves and embeddings."""
    source = setup.source
    name = setup.names["dataset"] + (" (synthetic data)" if source.synthetic else "")
    inputs = f"{len(data.encoding.columns):,} columns as {data.width:,} features"
    if block := data.encoding.block:
        inputs = f"each is an array of {' × '.join(map(str, block.shape))}"
    elif not data.encoding.columns:
        inputs = "the only inputs are text or images"
    usable = len(data.train) - (0 if data.train.blank is None else data.train.blank.sum())
    sizes = f"{usable:,} training and {len(data.held_out):,} held-out rows"
    if data.folds is not None:
        sizes = f"{usable:,} rows in {data.folds.max() + 1} folds, each row held out once"
    yield Finding(
        "\n  ".join([f"{name}: {sizes}; {inputs}", *_details(data, setup.job.task.fitted(data))])
    )
    if most := max(map(len, expanded.encoding.curves), default=0):
        budget = setup.job.privacy.epsilon if setup.assembly.private else float("inf")
        yield Finding(f"  with ε = {budget:g}, each number's curve has up to {most} knots")
    for embedding in expanded.encoding.embeddings:
        column = embedding.column or "each array"
        yield Finding(f"  {column} gives {embedding.width:,} features, by {embedding.encoder_name}")
    for note in expanded.notes[len(data.notes) :]:
        yield Finding(f"  {note}")
    for warning in lost_categories(data, source.categories):
        yield Finding(warning, "private warning")
    if not (source.published or source.synthetic) and type(source).load is Source.load:
        for warning in warnings_about(data, setup.schema.client_column):
            yield Finding(warning, "private warning")


def _details(data: Dataset, task: Task) -> Iterator[str]:
    held_out = data.held_out
    yield from task.describe(data)
    if data.person:
        yield about_people(data)
    if data.kept_whole and data.folds is None:
        names = sorted(set(cells.each(data.held_out_cells[data.kept_whole], cells.text)))
        yield f"held out whole: {first_few(names)}"
    if data.groups:
        marks = {data.privileged: "privileged"}
        yield f"groups: {shares_in_words(data.groups, held_out.groups, marks)}"
        small = GroupSizes.of(data.groups, held_out.groups, held_out.labels).too_small()
        if small and len(data.classes) > 1:
            yield f"too few held-out rows to judge: {first_few(small)}"
    by_reason = defaultdict(list)
    for column, reason in data.left_out.items():
        by_reason[reason].append(column)
    yield from (f"left out {', '.join(names)}: {reason}" for reason, names in by_reason.items())
    yield from data.notes


def of_job(setup: Setup, data: Dataset, model: Architecture, request: Request) -> Iterator[Finding]:
    """Tell what a job's settings imply for its privacy and its speed."""
    for note in _notes(setup, data, model, request):
        yield Finding(f"  {note}")
    for warning in _warnings(setup, model):
        yield Finding(warning, "warning")


def _notes(setup: Setup, data: Dataset, model: Architecture, request: Request) -> Iterator[str]:
    job, assembly = setup.job, setup.assembly
    if fewer := data.about_sites:
        yield fewer
    if job.seed is None and job.nodes > 1 and not data.client_column:
        yield (
            f"the rows are dealt to {job.nodes:,} simulated clients; nodes=1 trains on all of them "
            "together, which needs the least noise"
        )
    if assembly.clips and assembly.private and (note := _beyond_plain_dpsgd(setup)):
        yield note
    if (finetuning := assembly.parts.finetuning) and assembly.private and not finetuning.noise:
        yield "the clients' own models are trained on without noise; ε covers only the shared one"
    if data.person and assembly.unit == "person":
        yield "ε protects each person, and a round trains on one of their rows"
    elif data.person and assembly.unit == "record" and assembly.private:
        yield "ε protects one row: a person with k rows gets kε, and δ times k·e^((k−1)ε)"
    if data.schema_share:
        yield (
            "what is not declared is estimated from all the rows. That takes "
            f"{data.schema_share:.0%} of the training rows' precision, and adds about "
            f"{(1 - data.schema_share) ** -0.5 - 1:.0%} to the noise in training"
        )
    elif entry := next((entry for entry in job.earlier if entry.purpose == "schema"), None):
        yield (
            f"what is not declared is estimated from the held-out rows, at ε = {entry.epsilon:g} "
            f"and δ = {entry.delta:g}. No client has those rows, so training keeps its whole budget"
        )
    if data.validation_rows:
        charged = job.decision.charged and assembly.private
        but = ", but for the stored thresholds, which are chosen under DP" if charged else ""
        yield (
            f"{data.validation_rows:,} of the training rows are set aside for validation. They are "
            f"the server's, and ε does not cover them{but}"
        )
    if getattr(model, "pickles_base", False):
        yield (
            "the model was given already built, so every run stores its frozen weights. Give its "
            "class, or a function that builds it, and a run stores only what it trains"
        )
    if (
        job.engine not in ("auto", "lanes")
        or assembly.parts.solver
        or request.cpu_engine == "trees"
    ):
        return
    if request.cpu_engine == "opacus":
        yield (
            f"the tensor engine cannot follow the model, since {tensor_obstacle(model)}. So it "
            "takes the slower opacus engine"
        )
    elif assembly.parts.of_a_step.are_set:
        yield (
            "the fused kernels run no clip rule, client optimiser or correlated noise, so a job "
            "with one takes the slower tensor engine"
        )
    elif job.training.augment and request.cpu_engine != "modules":
        yield "the fused kernels do not augment rows, so the job takes the slower tensor engine"
    elif request.cpu_engine == "modules":
        why = "has its own loss" if setup.own_loss else "is no plain stack of dense layers"
        yield f"the model {why}, so it takes the tensor engine"
    elif request.cpu_engine != "lanes":
        yield "the fused kernels lack this task's loss, so it takes the slower tensor engine"
    elif "lanes" not in request.engines and request.device != "cpu" and gpus():
        yield "the GPU's fused kernel cannot take this model or task; the tensor engine is slower"


def _beyond_plain_dpsgd(setup: Setup) -> str:
    """Say what a job adds to plain DP-SGD by default, and how to do without it."""
    additions = {}
    if setup.assembly.calibration_share:
        additions["calibration=none"] = "gives part of ε to recalibration"
    if isinstance(setup.assembly.parts.server_optimizer, Averaging):
        additions["training.average=0"] = "averages its last models"
    if not additions:
        return ""
    what = " and ".join(additions.values())
    return f"DP-SGD here {what}; for the plain one, add {' '.join(additions)}"


def _untuned_settings(setup: Setup) -> list[str]:
    """List what a user's mechanism leaves at a default that cannot follow its noise."""
    assembly = setup.assembly
    if assembly.clips or not (assembly.private and is_users(type(setup.job.mechanism))):
        return []
    untuned = []
    if RATE in setup.job.automatic and not assembly.parts.solver:
        untuned.append(RATE)
    option = setup.composer.settings({"mechanism": setup.names["mechanism"]})["mechanism"]
    in_file = any(
        "clip_norm" in rule.get("privacy", ()) for rule in option.get("tuned", {}).values()
    )
    if "clip_norm" in assembly.reads and not (in_file or CLIP_NORM in setup.axes):
        untuned.append(CLIP_NORM)
    return untuned


def _warnings(setup: Setup, model: Architecture) -> Iterator[str]:
    job, source = setup.job, setup.source
    claims = setup.assembly.guarantee != "none"
    if last := getattr(model, "ends_in", ""):
        yield (
            f"The model ends in a {last}, but its outputs are taken as logits, so it will learn "
            f"slowly and its probabilities will be wrong. Remove the last {last}."
        )
    if job.mechanism.warning:
        yield job.mechanism.warning
    if untuned := _untuned_settings(setup):
        yield (
            f"{setup.typed('mechanism')} adds its noise outside the local steps, so its "
            f"{' and '.join(untuned)} cannot follow that noise, as dpsgd's do. For an equal "
            "comparison, give values of your own, or use tune=grid for both."
        )
    if claims and job.leak:
        yield job.leak
    own_table = not (source.published or source.synthetic)
    if claims and own_table and job.seed is not None and setup.schema.schema == "held_out":
        kept = "common categories and rounded" if setup.schema.coarsen else "categories and exact"
        yield (
            f"ε does not cover the held-out rows. The stored model has their {kept} ranges, and "
            "the run stores their outcomes and groups, so do not share either. For a model to hand "
            "over, use `python -m fl_dp export`, which trains once more with secret noise."
        )
    if (
        job.seed is None
        and guarantee_of(setup) == "simulated"
        and not isinstance(setup.tune, Trial)
    ):
        reasons = " ".join(f"{fault} {remedy}" for fault, remedy in faults(setup))
        yield f"Even with seed=null this run is a simulation. {reasons}"
    if "noise_multiplier" in setup.assembly.reads and "epsilon" in setup.axes:
        yield "Where privacy.noise_multiplier is set, epsilon is ignored: read `ε spent`."
