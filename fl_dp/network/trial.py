"""Certificates, keys and YAML files with which one person can try a study on real sites."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from fl_dp.errors import require
from fl_dp.exporting.folder import require_free
from fl_dp.network.endpoint import SITE_NAME
from fl_dp.network.ledger_file import start_ledger
from fl_dp.network.machine_memory import ledger_of, remember_ledger
from fl_dp.network.trial_keys import make_keys
from fl_dp.terminal import say


def make_trial(
    out: Path,
    tables: Mapping[str, Path],
    address: str,
    limits: dict[str, Any],
    reading: Mapping[str, Any],
    new_ledgers: bool = False,
) -> dict[str, Path]:
    """Write a folder for the coordinator in `out`, and one for each site in `out/sites`.

    `tables` maps each site's name to its file. Every site gets the same `limits`, and the same
    settings for `reading` its table. A table that has a ledger on this machine keeps it, unless
    `new_ledgers` is set. It returns the path of each site's YAML file.
    """
    require_free(out)
    epsilon, delta = limits["epsilon"], limits["delta"]
    require(0 < epsilon < float("inf"), "--epsilon", epsilon, "give a positive number.")
    require(0 < delta < 1, "--delta", delta, "give a number between 0 and 1.")
    earlier_ledgers = {}
    for name, path in tables.items():
        advice = "a name has letters, digits, dots and dashes; give one as NAME=FILE."
        require(re.match(SITE_NAME, name), "site", name, advice)
        require(path.is_file(), name, path, "there is no such file.")
        if not new_ledgers and (earlier := ledger_of(path)):
            advice = (
                f"its ledger was {earlier}, which is gone, so what was spent on it is unknown. "
                "Restore that. If the table is public or invented, add --new-ledgers."
            )
            require(earlier.exists(), name, path, advice)
            earlier_ledgers[name] = earlier

    folders = {name: out / "sites" / name for name in tables}
    of_coordinator, of_sites = make_keys(out / "coordinator", folders, address)
    write_yaml(out / "coordinator" / "coordinator.yaml", of_coordinator)
    for name, path in tables.items():
        ledger = earlier_ledgers.get(name, Path("ledger.db"))
        if name in earlier_ledgers:
            say(f"{name} keeps its ledger, {ledger}.")
        else:
            start_ledger(folders[name] / ledger)
            remember_ledger(path, folders[name] / ledger)
        content = {
            "name": name,
            "table": {"path": str(path.resolve()), **reading},
            "limits": {"columns": []} | limits,
            "ledger": str(ledger),
            **of_sites[name],
        }
        write_yaml(folders[name] / "site.yaml", content)
    return {name: folder / "site.yaml" for name, folder in folders.items()}


def write_yaml(path: Path, content: Mapping[str, Any]) -> None:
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
