"""A stored model as a `torch.export` program."""

import io
import math
from typing import Any

import numpy as np
import torch

from fl_dp.config.stored_model import module_of
from fl_dp.data.encoding.features import Encoding
from fl_dp.errors import FlDpError, first_line
from fl_dp.models.interface import shape_of

_OF_THIS_MACHINE = "stack_trace", "nn_module_stack", "source_fn_stack", "from_node"


def exported_program(stored: dict[str, Any], state: dict[str, np.ndarray]) -> bytes:
    inputs, name = Encoding.from_json(stored["encoding"]).inputs, stored["model"].get("target")
    module, rows = module_of(stored, state), torch.export.Dim.AUTO
    shape = shape_of(inputs) if name else (math.prod(shape_of(inputs)),)
    try:
        program = torch.export.export(module, (torch.zeros(3, *shape),), dynamic_shapes=[{0: rows}])
    except Exception as error:  # a user's module may raise anything
        raise FlDpError(
            f"torch.export cannot follow {name or 'the model'}: {first_line(error)}"
        ) from error
    for node in program.graph.nodes:  # its notes for debugging hold paths and source code
        for key in _OF_THIS_MACHINE:
            node.meta.pop(key, None)
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()
