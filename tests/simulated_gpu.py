"""A stand-in for a GPU. It computes on the CPU, refuses mixed devices, and counts what would cost
time on a real one: launches, captures of graphs, and waits of the host for the device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from fl_dp.engines import select, verdicts
from fl_dp.engines.tensor import graphs
from fl_dp.runner import dispatch

DEVICE = torch.device("meta")
aten = torch.ops.aten


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.held = values
        return tensor

    def __setattr__(self, name, value):
        """Assigning to `data`, as `vector_to_parameters` does, is not dispatched."""
        super().__setattr__(name, value)
        if name == "data":
            self.held = value.held

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise RuntimeError("a tensor on the device was used by another thread")


def unwrapped(tree):
    return tree_map_only(OnDevice, lambda tensor: tensor.held, tree)


def reads_values(operation, arguments):
    """Whether the host must see a result before it can go on."""
    if operation in (aten.index.Tensor, aten.index_put_.default):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool(
        {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*operation.tags}
    )


class SimulatedGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.syncs = self.launches = self.fused = self.captures = 0
        self._tape = None

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
        from_device, target = any(isinstance(x, OnDevice) for x in tensors), keywords.get("device")
        if not from_device and target != DEVICE:
            return operation(*arguments, **keywords)
        to_device = target in (None, DEVICE)
        if operation is aten._to_copy.default:
            queued = to_device and keywords.get("non_blocking")
            self.syncs += from_device != to_device and not queued
        elif any(x.dim() and not isinstance(x, OnDevice) for x in tensors):
            raise RuntimeError(f"{operation} was given tensors on two devices")
        self.syncs += reads_values(operation, arguments)
        self.launches += not operation.is_view

        plain = unwrapped(arguments), unwrapped(keywords) | ({"device": "cpu"} if target else {})
        result = operation(*plain[0], **plain[1])
        if self._tape is not None and not operation.is_view:
            self._tape.append((operation, plain, result))
        if torch.Tag.inplace_view in operation.tags:  # such as squeeze_, which changes the shape
            return return_and_correct_aliasing(operation, arguments, keywords, arguments[0])
        if operation._schema.is_mutable:
            return arguments[0]
        return tree_map_only(torch.Tensor, OnDevice, result) if to_device else result

    def capture(self, step):
        """A replay repeats the captured operations on the same memory, and runs no Python."""
        before, self._tape = self.syncs, []
        step()
        tape, self._tape = self._tape, None
        assert self.syncs == before, "a graph cannot wait for the device"
        self.captures += 1

        def replay():
            self.launches += 1
            for operation, (arguments, keywords), result in tape:
                result.copy_(operation(*arguments, **keywords))

        return replay

    def install(self, monkeypatch):
        """Make this the machine's one GPU, on which every engine has passed its check."""
        from fl_dp.engines.gpu import draws, steps

        for module in (select, dispatch):
            monkeypatch.setattr(module, "gpus", lambda: ("meta",))
        monkeypatch.setattr(
            verdicts, "on_gpu", lambda engine, _: verdicts.Verdict("", -len(engine))
        )
        monkeypatch.setattr(graphs, "capture", self.capture)
        monkeypatch.setattr(steps, "run_round", Kernel(self, steps.run_round, fused=True))
        monkeypatch.setattr(draws, "fill_draws", Kernel(self, draws.fill_draws, fused=False))
        return self


class Kernel:
    """A Triton kernel, under its interpreter."""

    def __init__(self, gpu, kernel, fused):
        self._gpu, self._kernel, self._fused = gpu, kernel, fused

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
            assert all(isinstance(x, OnDevice) for x in tensors), "a kernel was given host memory"
            self._gpu.launches += 1
            self._gpu.fused += self._fused
            self._kernel[grid](*unwrapped(arguments), **options)

        return launch
