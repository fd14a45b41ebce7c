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

_OF_THIS_MACHINE = "stack_trace", "nn_module_stack", "source_fn_stack", "from_node"


def exported_program(stored: dict[str, Any], state: dict[str, np.ndarray]) -> bytes:
    described, width = stored["model"], Encoding.from_json(stored["encoding"]).width
    if "sizes" in described:
        name, module = "The model", Network.described(described).module()
    else:
        custom = Custom(locate("model", described["target"]), described["arguments"])
        name, module = custom.target, custom.build(width, len(stored["classes"])).module()
    module, rows = holding(module, state, name).eval(), torch.export.Dim.AUTO
    try:
        program = torch.export.export(module, (torch.zeros(3, width),), dynamic_shapes=[{0: rows}])
    except Exception as error:  # a user's module may raise anything
        raise FlDpError(f"torch.export cannot follow {name}: {first_line(error)}") from error
    for node in program.graph.nodes:  # its notes for debugging hold paths and source code
        for key in _OF_THIS_MACHINE:
            node.meta.pop(key, None)
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()
