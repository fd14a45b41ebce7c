"""Writes what may leave the building, and nothing else."""

import json
from pathlib import Path

from fl_dp.errors import FlDpError
from fl_dp.exporting.inputs import describe_inputs
from fl_dp.exporting.statement import objections, statement
from fl_dp.tracking.formats import upgraded_run
from fl_dp.tracking.models import read_model, read_privacy
from fl_dp.tracking.store import Store


def export(store: Store, run_id: str, out: Path, force: bool = False) -> None:
    stored, state = read_model(store, run_id)
    run, privacy = upgraded_run(store.run(run_id)), read_privacy(store, run_id)
    if (against := objections(run, privacy)) and not force:
        listed = "".join(f"\n  {each.fault} {each.remedy}" for each in against)
        raise FlDpError(
            f"The run {run_id} is not fit to be released:{listed}\n"
            "--force exports it all the same, and the statement then says so."
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FlDpError(f"--out {out} is not an empty folder; name a new one.")
    from fl_dp.exporting.program import exported_program

    files = {
        "model.pt2": exported_program(stored, state),
        "encoding.json": json.dumps(describe_inputs(stored), indent=1, ensure_ascii=False).encode(),
        "privacy.md": statement(run, privacy, against).encode(),
    }
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (out / name).write_bytes(content)
    except OSError as error:
        raise FlDpError(f"The export cannot be written to {out}: {error}") from error
