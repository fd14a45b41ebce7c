"""A stored model as a `torch.export` program that takes any batch and names no file."""

import io
import re
import warnings
from typing import Any
from zipfile import ZipFile

import numpy as np
import torch
from torch import fx, nn
from torch.export import ExportedProgram

from fl_dp.config.stored_model import module_of
from fl_dp.errors import FlDpError, first_line
from fl_dp.exporting.inputs import input_shape
from fl_dp.models.custom import seeded
from fl_dp.models.examples import Examples
from fl_dp.streams import Streams

_BATCHES = 1, 2, 100
_NEEDED = "val", "tensor_meta", "unbacked_bindings"  # a node's other notes are for debugging
_PYTORCH_OWN = "aten", "prims", "higher_order", "profiler", "export"  # namespaces of operators
_PATH = re.compile(rb"(/|\\\\)[\w.~-]")  # JSON doubles a backslash
_TENSOR = re.compile(r"data/(weights/weight|constants/tensor)_\d+|data/sample_inputs/model.pt")


def exported_program(stored: dict[str, Any], state: dict[str, np.ndarray]) -> bytes:
    """Return the bytes of model.pt2, which have been loaded again and compared with the module."""
    name = stored["model"].get("target", "the model")
    shape = input_shape(stored)
    module = module_of(stored, state)
    examples = Examples.of(module, shape)
    faults = []
    # The usual tracer takes len(x) for a constant. The strict one does not, but knows less Python.
    for strict in (False, True):
        try:
            with seeded(Streams(0), "constants"):
                example, rows = torch.zeros(3, *shape), {0: torch.export.Dim.AUTO}
                program = torch.export.export(
                    module, (example,), dynamic_shapes=[rows], strict=strict
                )
                content = _saved(program := _flattened(program))
                _require_same_scores(content, module, examples)
        except Exception as error:  # a user's module may raise anything
            faults.append(error)
        else:
            _require_own_operators(program, name)
            _require_no_path(content, name)
            return content
    fault = str(faults[0]) if isinstance(faults[0], FlDpError) else first_line(faults[0])
    raise FlDpError(
        f"torch.export cannot follow {name}: {fault}\nIts forward must treat every batch alike: "
        "write x.shape[0] for len(x), torch.where for an `if` on a tensor, and tensor operations "
        "for NumPy or a loop over rows. Then export again, or, if the run was given a module that "
        "was already built, train again."
    ) from faults[0]


def warm_up() -> None:
    """Export and load a small layer, after which PyTorch does so for any other at once."""
    program = torch.export.export(
        nn.Linear(2, 2), (torch.zeros(3, 2),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    )
    torch.export.load(io.BytesIO(_saved(program))).module()


def _nodes(program: ExportedProgram) -> list[fx.Node]:
    """Return the nodes of every graph. no_grad, autocast and cond each nest a graph in another."""
    graphs = [
        module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)
    ]
    return [node for module in graphs for node in module.graph.nodes]


def _flattened(program: ExportedProgram) -> ExportedProgram:
    """Inline the no_grad and autocast blocks, since PyTorch cannot load one that is inside
    another."""
    if not any("wrap_with" in str(node.target) for node in _nodes(program)):
        return program
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about its own code
        return program.run_decompositions({})


def _saved(program: ExportedProgram) -> bytes:
    """Save the program without notes, assertions' messages, or numbers that it does not read."""
    for module in program.graph_module.modules():
        getattr(module, "meta", {}).pop("custom", None)
    for node in _nodes(program):
        node.meta = {key: node.meta[key] for key in _NEEDED if key in node.meta}
        if node.op == "call_function" and "assert" in str(node.target):
            node.args = tuple("A check failed" if isinstance(a, str) else a for a in node.args)
    read = {node.name for node in program.graph.nodes if node.users}
    for spec in program.graph_signature.input_specs:
        for tensors in (program.state_dict, program.constants):
            if isinstance(tensor := tensors.get(spec.target or ""), torch.Tensor):
                # A slice would be saved with the whole of the tensor that it was cut from.
                copy = (
                    tensor.detach().clone() if spec.arg.name in read else torch.zeros_like(tensor)
                )
                trained = isinstance(tensor, nn.Parameter)
                tensors[str(spec.target)] = nn.Parameter(copy, False) if trained else copy
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


@torch.no_grad()
def _require_same_scores(content: bytes, module: nn.Module, examples: Examples) -> None:
    loaded = torch.export.load(io.BytesIO(content)).module()
    for count in _BATCHES:
        rows = examples.draw(count)
        with seeded(Streams(0), "constants"):  # a module may draw in evaluation too
            expected = module(rows.clone())
        try:
            with seeded(Streams(0), "constants"):
                torch.testing.assert_close(
                    loaded(rows), expected, rtol=1e-4, atol=1e-5, equal_nan=True
                )
        except (AssertionError, RuntimeError) as error:
            raise FlDpError(
                f"the program does not give its scores for {count} row(s) ({first_line(error)})"
            ) from error


def _require_own_operators(program: ExportedProgram, name: str) -> None:
    for node in _nodes(program):
        if getattr(node.target, "namespace", "aten") not in _PYTORCH_OWN:
            raise FlDpError(
                f"{name} uses the operator {node.target}, which PyTorch alone cannot load. "
                "Write that step with PyTorch's own functions."
            )


def _require_no_path(content: bytes, name: str) -> None:
    """Refuse a saved program that holds a path. This looks at the bytes, since another PyTorch may
    keep notes in other places."""
    with ZipFile(io.BytesIO(content)) as archive:
        for member in archive.namelist():
            if _TENSOR.fullmatch(member.partition("/")[2]):
                continue
            for text in archive.read(member).split(b'"'):
                if _PATH.search(text):
                    raise FlDpError(
                        f"The program of {name} would hold {text[:200].decode(errors='replace')!r}"
                        ", which looks like a path. Take it out of the module's names and texts."
                    )
