"""Certificates, keys and YAML files with which one person can try a study on real sites."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from fl_dp.data.sources.table import Table
from fl_dp.errors import require
from fl_dp.exporting.folder import require_free
from fl_dp.network.endpoint import SITE_NAME
from fl_dp.network.spending import start_ledger
from fl_dp.network.trial_keys import make_keys


def make_trial(
    out: Path, tables: Mapping[str, Path], address: str, limits: dict[str, Any], columns: list[str]
) -> None:
    """Write a folder for the coordinator in `out`, and one for each site in `out/sites`.

    `tables` maps each site's name to its file, and `columns` names the columns of files without a
    header. Every site gets the same `limits`, and offers all its columns. The authority's key is
    not kept, so nobody can add a site later.
    """
    require_free(out)
    epsilon, delta = limits["epsilon"], limits["delta"]
    require(0 < epsilon < float("inf"), "--epsilon", epsilon, "give a positive number.")
    require(0 < delta < 1, "--delta", delta, "give a number between 0 and 1.")
    offered_columns = {}
    for name, path in tables.items():
        advice = "a name has letters, digits, dots and dashes; give one as NAME=FILE."
        require(re.match(SITE_NAME, name), "site", name, advice)
        frame = Table(path=str(path), target=0, columns=tuple(columns) or None).read()
        offered_columns[name] = [str(column) for column in frame]

    folders = {name: out / "sites" / name for name in tables}
    of_coordinator, of_sites = make_keys(out / "coordinator", folders, address)
    _write_yaml(out / "coordinator" / "coordinator.yaml", of_coordinator)
    for name, path in tables.items():
        start_ledger(folders[name] / "ledger.db")
        table: dict[str, Any] = {"path": str(path.resolve())}
        if columns:
            table["columns"] = columns
        content = {
            "name": name,
            "table": table,
            "limits": limits | {"columns": offered_columns[name]},
            "ledger": "ledger.db",
            **of_sites[name],
        }
        _write_yaml(folders[name] / "site.yaml", content)


def _write_yaml(path: Path, content: Mapping[str, Any]) -> None:
    """Write a YAML file in which all text is quoted, except the names of its settings.

    Without quotes, a hexadecimal key such as 12e3 would be read back as a number.
    """

    class Quoting(yaml.SafeDumper):
        def choose_scalar_style(self) -> str:
            event: Any = self.event
            plain = self.simple_key_context and event.value[:1].isalpha()
            if event.tag.endswith(":str") and not plain:
                return '"'
            return super().choose_scalar_style()

    text = yaml.dump(
        content,
        Dumper=Quoting,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=None,
        width=100,
    )
    path.write_text(text, encoding="utf-8")
