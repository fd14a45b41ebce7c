"""A YAML loader whose values mean what they do on the command line."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
# 1e-5 is a number, and yes, 010 and 2020-01-01 are text.
_SCALARS = {
    "null": r"~|null|",
    "bool": r"[Tt]rue|[Ff]alse",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.inf",
    "merge": r"<<",
}


class PlainLoader(yaml.SafeLoader):
    """A safe loader that reads scalars as the command line does, and refuses a repeated key."""

    yaml_implicit_resolvers: Any = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(f"^({form})$")) for kind, form in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Build a mapping, unless one of its keys is given twice."""
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in keys[:place]:
                raise yaml.MarkedYAMLError(f"{key.value} is given twice", key.start_mark)
        return super().construct_mapping(node, deep)
