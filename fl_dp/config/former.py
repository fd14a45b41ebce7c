"""The ids that release b20e0ed gave, so that the runs and checkpoints that it stored are found.

It counted the device and the data's path, and knew a script's classes by their bytecode. Nothing
new is stored by these rules, which must never change.
"""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import product
from types import CodeType
from typing import Any

from fl_dp.config.jobs.setup import Setup
from fl_dp.federated.job import Job
from fl_dp.identity import digest, is_users, lineage, revisions


def former_code(setup: Setup, features: Any, classes: int) -> str | None:
    """None if the release cannot have run this job."""
    own = [kind for kind in setup.kinds if is_users(kind)]
    if revisions([Job, *setup.kinds]) or (setup.retargeted and not own) or setup.own_loss:
        return None
    model = setup.job.model
    texts = _own_code(setup.kinds)
    texts += [] if model.dense else [former_model_digest(model, features, classes)]
    return digest(*texts) if texts else ""


def former_ids(setup: Setup, fingerprint: str, code: str, paths: Iterable[str]) -> Iterator[str]:
    """`paths` are those under which the store has runs on the same table."""
    params, job = dict(setup.stated), setup.job
    params |= {f"privacy.{name}": "null" for name in job.reads - set(job.mechanism.reads)}
    usual = "lanes" if job.model.dense else "opacus"
    engines = ["auto", usual] if params["engine"] in ("auto", usual) else [params["engine"]]
    devices = dict.fromkeys([job.device, "auto", "cpu", "cuda"])
    others = paths if setup.identifying["dataset.path"] == "null" else ()
    for path, device, engine in product([params["dataset.path"], *others], devices, engines):
        where = {"dataset.path": path, "device": device, "engine": engine}
        yield digest(params | where, fingerprint, code)


def former_model_digest(model: Any, features: Any, classes: int) -> str:
    if not hasattr(model.factory, "__qualname__"):  # an instance, which it refused
        return model.target
    module, scores = model.probe(features, classes)
    code = _own_code([model.factory, *map(type, module.modules())])
    return digest(code, re.sub(r" at 0x\w+", "", repr(module)), scores)


def _own_code(parts: Iterable[Any]) -> list[str]:
    return [_code(part) for part in lineage(parts) if is_users(part)]


def _code(part: Any) -> str:
    if part.__module__ != "__main__":
        try:
            return inspect.getsource(sys.modules[part.__module__])
        except (KeyError, OSError, TypeError):
            pass
    members = vars(part).values() if isinstance(part, type) else [part]
    functions = [getattr(member, "fget", member) for member in members]
    return "".join(_bytecode(f.__code__) for f in functions if inspect.isfunction(f))


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return f"{code.co_code.hex()}{code.co_names}{constants}"
