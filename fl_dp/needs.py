"""What a part of a job can require of the other parts, or of the data."""

from collections.abc import Collection, Iterable
from enum import Enum
from typing import NamedTuple

from fl_dp.errors import require


class Need(Enum):
    """A part lists these in `needs`. Each value ends the sentence "it needs ..."."""

    ROUNDS = "at least 2 rounds, since it learns from each round for the next"
    GLOBAL_MODEL = "a global model, which algorithm=local and mr_mtl lack"
    CONVEX_LOSS = "a convex loss; add model=logistic or model=svm"
    BUILT_IN_MODEL = "model=mlp, logistic or svm"
    LOCAL_STEPS = "local steps, and this mechanism takes none"
    PLAIN_SGD = "plain SGD, without momentum or Adam"
    CLIPPING = "each row's gradient clipped; use mechanism=dpsgd with a finite ε, or clip_only"
    NOISE_IN_STEPS = "mechanism=dpsgd, clip_only or none, which have no noise outside local steps"
    SENT_AS_TRAINED = "mechanism=dpsgd, clip_only or none, and this one adds its noise elsewhere"
    OWN_NOISE = "each client to be accounted apart, and under client_level all share one noise"
    PRIVATE_MODELS = "models that ε covers; set algorithm.noise=true"
    POOLED_ROWS = (
        "the pooled rows and no other method, since it is a reference without DP: use "
        "baselines=true, or mechanism=none nodes=1 rounds=1"
    )

    # Of the trust:
    EACH_MESSAGE = (
        "each client's own message, and this trust allows only their sum; use trust=local"
    )
    STEPS_APART = "local steps between two sums, which would break shared noise; use trust=local"
    SUMMED_ANSWERS = "trust=local, since under a solver the clients' answers are not added up"
    SUM_OF_CLIENTS = "trust=local, since its noise is not one Gaussian on a sum over the clients"
    TRUSTED_SERVER = "trust=server, since the server may be the one that adds its noise"

    # Of the data:
    HELD_OUT = "rows that no model trains on; leave dataset.folds unset"
    GROUPS = "groups; set dataset.protected"
    CLASSES = "a target that is a class"
    TWO_CLASSES = "two classes, between which to put a threshold; use decision=argmax"
    VALIDATION = "validation rows of both classes; raise dataset.validation_fraction"


class Requirement(NamedTuple):
    """What one setting needs. An error names it as `setting=value`."""

    setting: str
    value: object
    needs: Iterable[Need]
    otherwise: str = ""  # a sentence that says how to do without the setting


def name_of(part: object) -> str:
    """What an error calls a part: its `name`, or else that of its class."""
    return getattr(part, "name", type(part).__name__.lower())


def require_met(requirements: Iterable[Requirement], lacking: Collection[Need]) -> None:
    """Refuse the first setting that needs something lacking."""
    for setting, value, needs, otherwise in requirements:
        for need in needs:
            advice = f"it needs {need.value}. {otherwise}".rstrip()
            require(need not in lacking, setting, value, advice)
