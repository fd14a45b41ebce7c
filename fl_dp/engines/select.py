"""Which engine and device a job gets. PyTorch is imported only when it is needed."""

from functools import cache
from importlib.metadata import version
from typing import cast

from fl_dp.engines.lane import Engine

from fl_dp.errors import require
from fl_dp.federated.job import Job
from fl_dp.federated.run import Federation
from fl_dp.models.dense import Network


@cache
def gpu_count() -> int:
    if version("torch").endswith("+cpu"):
        return 0
    import torch

    return torch.cuda.device_count()


def engine_of(job: Job) -> str:
    return "lanes" if job.model.dense and job.engine != "opacus" else "opacus"


def device_of(job: Job) -> str:
    """On this machine. Left to choose, it keeps work that is all small steps on the CPU."""
    if job.device == "auto":
        sequential = job.mechanism.solves or job.training.batch_size == 1
        return "cuda" if not sequential and gpu_count() else "cpu"
    found = job.device == "cpu" or gpu_count()
    require(found, "device", "cuda", "PyTorch finds no GPU on this machine; use device=cpu.")
    return job.device


def make_engine(federation: Federation, device: str) -> Engine:
    data, architecture = federation.data, federation.architecture
    if engine_of(federation.job) == "opacus":
        from fl_dp.engines.reference import OpacusEngine

        return OpacusEngine(data, architecture, federation.job.model.hinge, device)
    if device == "cpu":
        from fl_dp.engines.cpu.engine import CpuLanes

        return CpuLanes(data, cast(Network, architecture))
    from fl_dp.engines.tensor.engine import TensorLanes

    return TensorLanes(data, cast(Network, architecture), device)
