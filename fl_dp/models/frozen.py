"""The part of a user's module that is not trained: its frozen parameters and its buffers.

In fine-tuning that is nearly all of it. So copies of the module share the frozen parameters, and a
stored model keeps only a fingerprint of each tensor that the user's code can supply again.
"""

import math
from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor, nn

from fl_dp.errors import FlDpError

# A tensor's norm, and the real and imaginary parts of a sum of its numbers under fixed phases.
# Unlike a hash, it survives the rounding by which random or computed weights differ by machine.
Fingerprint = list[float]

_ROUNDING = 1e-6  # how far a fingerprint may move, as a share of the tensor's norm
_ALWAYS_STORED_BYTES = 2**18  # up to this size, a stored model depends on nothing but its class


def frozen_parameters(module: nn.Module) -> list[nn.Parameter]:
    """List the parameters that require no gradient."""
    return [parameter for parameter in module.parameters() if not parameter.requires_grad]


def thin_copy(module: nn.Module) -> nn.Module:
    """Copy a module, except for the memory of its frozen parameters, which nothing may write to."""
    shared = {id(p): nn.Parameter(p.detach(), False) for p in frozen_parameters(module)}
    return deepcopy(module, shared)


def untrained_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the frozen parameters and the buffers that are in the module's `state_dict`."""
    state = module.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if not tensor.requires_grad}


def has_large_base(module: nn.Module) -> bool:
    """Whether the module's untrained state is too large to be stored with every run."""
    return sum(tensor.nbytes for tensor in untrained_state(module).values()) > _ALWAYS_STORED_BYTES


def repeatable_base(module: nn.Module, rebuilt: nn.Module) -> dict[str, Fingerprint]:
    """Return the fingerprints of the untrained tensors that a second build has given again."""
    again = untrained_state(rebuilt)
    return {
        name: _fingerprint(tensor)
        for name, tensor in untrained_state(module).items()
        if name in again and torch.equal(tensor, again[name])
    }


def checked_base(
    module: nn.Module, fingerprints: Mapping[str, Fingerprint], name: str
) -> dict[str, Tensor]:
    """Return the module's tensors of these fingerprints, or raise `FlDpError` if any differs.

    `name` is what the error calls the module.
    """
    state = module.state_dict()
    changed = [
        key
        for key, stored in fingerprints.items()
        if key not in state or math.dist(_fingerprint(state[key]), stored) > _ROUNDING * stored[0]
    ]
    if changed:
        raise FlDpError(
            f"{name} has another frozen base than the one that this run trained on: "
            f"{len(changed):,} of its {len(fingerprints):,} tensors differ, such as {changed[0]}. "
            "The run stores only the weights that it trained. Restore the base's checkpoint, or "
            "the code and the libraries that made it, or train again with rerun=true."
        )
    return {key: state[key] for key in fingerprints}


def _fingerprint(tensor: Tensor) -> Fingerprint:
    """Take a tensor's fingerprint. Every number has a factor of modulus 1, so each one counts."""
    numbers = tensor.detach().double().nan_to_num(nan=0.5, posinf=1, neginf=-1)
    matrix = torch.atleast_2d(numbers).flatten(1)
    down, across = (torch.arange(size, dtype=torch.float64) ** 2 for size in matrix.shape)
    by_row = torch.complex(matrix @ across.cos(), matrix @ across.sin())
    total = complex((by_row * torch.exp(1j * math.sqrt(2) * down)).sum())
    return [float(matrix.norm()), total.real, total.imag]
