"""Packs as files, for other processes. Those on one machine then map one copy of the data."""

from pathlib import Path

import cloudpickle
import joblib

from fl_dp.runner.spec import Pack


def write_pack(pack: Pack, number: int) -> Path:
    """Write a pack into the sweep's scratch folder, and return its file. Packs share their data."""
    folder = pack.progress.parent
    data = folder / f"{pack.specs[0].data_key}.data"
    file = folder / f"{number}.pack"
    if not data.exists():
        joblib.dump(pack.data, data)
    file.write_bytes(cloudpickle.dumps((pack.specs, data, pack.progress, pack.placement)))
    return file


def read_pack(file: Path) -> Pack:
    """Read a pack that `write_pack` wrote. Its data is mapped into memory, and not copied."""
    specs, data, progress, placement = cloudpickle.loads(file.read_bytes())
    return Pack(specs, joblib.load(data, mmap_mode="r"), progress, placement=placement)
