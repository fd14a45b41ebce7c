"""Which engine and device a job gets on this machine. An engine is imported when it is made."""

import warnings
from functools import cache
from importlib.metadata import version
from typing import Any, Literal, NamedTuple

from fl_dp.data.dataset import Dataset
from fl_dp.engines import verdicts
from fl_dp.engines.gpu.limits import fuses_on_gpu
from fl_dp.engines.lane import FUSED_LOSSES, Engine
from fl_dp.engines.stacked import Stacked
from fl_dp.errors import FallbackWarning, FlDpError, require
from fl_dp.models.dense import Network
from fl_dp.models.interface import Architecture
from fl_dp.models.trees import Forest
from fl_dp.terminal import remember

DeviceSetting = Literal["auto", "cpu", "cuda"]
EngineSetting = Literal["auto", "lanes", "tensor", "opacus"]


class Request(NamedTuple):
    """The engines that can run a job, and the device that its settings ask for."""

    engines: tuple[str, ...]  # the engines that may run the job on a GPU
    cpu_engine: str
    device: DeviceSetting

    @classmethod
    def of(
        cls,
        model: Architecture,
        engine: EngineSetting,
        device: DeviceSetting,
        sequential: bool,
        has_step_parts: bool = False,
    ) -> "Request":
        """Work out the request of a job with this model and these settings.

        `sequential` work is all in small steps, so with device=auto it stays on the CPU. A step's
        own parts, augmentation among them, need PyTorch, and see a module's weights in its order.
        """
        if device == "auto" and sequential:
            device = "cpu"
        if isinstance(model, Forest):
            return cls(("trees",), "trees", "cpu")
        network = network_of(model)
        if has_step_parts and not isinstance(model, Network):
            network = None
        if engine == "opacus" or (not network and tensor_obstacle(model)):
            return cls(("opacus",), "opacus", device)
        if not network:
            return cls(("modules",), "modules", device)
        if engine == "tensor" or has_step_parts or network.loss not in FUSED_LOSSES:
            return cls(("tensor",), "tensor", device)
        return cls(("lanes", "tensor") if fuses_on_gpu(network) else ("tensor",), "lanes", device)


class Placement(NamedTuple):
    """An engine on a device."""

    engine: str  # as the setting names it; or "modules", the tensor engine for any module
    device: str  # "cpu", or such as "cuda:0"

    @property
    def setting(self) -> str:
        """The value of the setting `engine` that stands for this placement's engine."""
        return "tensor" if self.engine == "modules" else self.engine


def network_of(model: Architecture) -> Network | None:
    """Return the stack of dense layers that a model amounts to, or None if it is no such stack."""
    if isinstance(model, Network):
        return model
    return stack.network if (stack := getattr(model, "stack", None)) else None


def tensor_obstacle(model: Any) -> str:
    """Say why the tensor engine cannot follow a user's module. It is empty if it can."""
    from fl_dp.engines.tensor.support import obstacle

    return obstacle(model)


@cache
def gpus() -> tuple[str, ...]:
    """Return the GPUs that the driver lists. Only a check tells whether PyTorch can use them."""
    if version("torch").endswith("+cpu"):
        return ()
    import torch

    return tuple(f"cuda:{index}" for index in range(torch.cuda.device_count()))


@cache
def placements(request: Request) -> tuple[Placement, ...]:
    """Return each GPU that can run the job, with its fastest engine that passed, or else the CPU.

    A failed check draws a warning. It is an error if device=cuda and no GPU is left.
    """
    on_cpu = (Placement(request.cpu_engine, "cpu"),)
    if request.device == "cpu":
        return on_cpu
    advice = "PyTorch finds no GPU on this machine; use device=cpu."
    require(gpus() or request.device == "auto", "device", "cuda", advice)
    usable = []
    failures: dict[Placement, str] = {}
    for gpu in gpus():
        speeds = {}
        for engine in request.engines:
            verdict = verdicts.on_gpu(engine, gpu)
            if verdict.failure:
                failures[Placement(engine, gpu)] = verdict.failure
            else:
                speeds[engine] = verdict.steps_a_second
        if speeds:
            usable.append(Placement(max(speeds, key=speeds.__getitem__), gpu))
    chosen = tuple(usable) or on_cpu
    if failures:
        causes = " ".join(
            f"engine={place.engine} failed its check on {place.device}: {cause.rstrip('.')}."
            for place, cause in failures.items()
        )
        again = "`python -m fl_dp check` tests them again."
        if request.device == "cuda" and not usable:
            raise FlDpError(f"device=cuda: {causes} Use device=cpu; {again}")
        instead = ", ".join(f"engine={place.engine} on {place.device}" for place in chosen)
        warnings.warn(f"{causes} Using {instead}; {again}", FallbackWarning, stacklevel=1)
        remember(f"{causes} Using {instead}.")
    return chosen


def make_engine(placement: Placement, data: Dataset, architecture: Any, threads: int = 1) -> Engine:
    """Make the engine of a placement, which must be one that the architecture's `Request` allows.

    Only `lanes` on the CPU uses more than one thread.
    """
    engine, device = placement
    if engine == "opacus":
        from fl_dp.engines.reference import OpacusEngine

        return OpacusEngine(data, architecture, device)
    if engine == "modules":
        from fl_dp.engines.tensor.modules import ModuleEngine

        return ModuleEngine(data, architecture, device)
    if stack := getattr(architecture, "stack", None):
        return Stacked(make_engine(placement, data, stack.network, threads), stack.places)
    if engine == "tensor":
        from fl_dp.engines.tensor.engine import TensorEngine

        return TensorEngine(data, architecture, device)
    if device == "cpu":
        from fl_dp.engines.cpu.engine import CpuLanes

        return CpuLanes(data, architecture, threads)
    from fl_dp.engines.gpu.engine import GpuLanes

    return GpuLanes(data, architecture, device)
