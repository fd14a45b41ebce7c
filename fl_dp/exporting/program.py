"""A stored model as a `torch.export` program."""

import io
from typing import Any

import numpy as np
import torch

from fl_dp.config.schema import locate
from fl_dp.data.encoding import Encoding
from fl_dp.errors import FlDpError, first_line
from fl_dp.models.custom import Custom, holding
from fl_dp.models.dense import Network
from fl_dp.models.interface import Architecture

_OF_THIS_MACHINE = "stack_trace", "nn_module_stack", "source_fn_stack", "from_node"


def exported_program(stored: dict[str, Any], state: dict[str, np.ndarray]) -> bytes:
    described, inputs = stored["model"], Encoding.from_json(stored["encoding"]).inputs
    model: Architecture
    if "sizes" in described:
        name, model = "The model", Network.described(described)
    else:
        custom = Custom(locate("model", described["target"]), described["arguments"])
        name, model = custom.target, custom.build(inputs, len(stored["classes"]))
    module, rows = holding(model.module(), state, name).eval(), torch.export.Dim.AUTO
    try:
        program = torch.export.export(
            module, (torch.zeros(3, *model.shape),), dynamic_shapes=[{0: rows}]
        )
    except Exception as error:  # a user's module may raise anything
        raise FlDpError(f"torch.export cannot follow {name}: {first_line(error)}") from error
    for node in program.graph.nodes:  # its notes for debugging hold paths and source code
        for key in _OF_THIS_MACHINE:
            node.meta.pop(key, None)
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()
