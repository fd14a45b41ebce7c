"""Packs as files, for other processes. Those on one machine then map one copy of the data."""

from pathlib import Path

import cloudpickle
import joblib

from fl_dp.runner.spec import Pack


def write_pack(pack: Pack, number: int) -> Path:
    """Into the sweep's scratch folder."""
    folder = pack.progress.parent
    data, file = folder / f"{pack.specs[0].data_key}.data", folder / f"{number}.pack"
    if not data.exists():
        joblib.dump(pack.data, data)
    file.write_bytes(cloudpickle.dumps((pack.specs, data, pack.progress, pack.placement)))
    return file


def read_pack(file: Path) -> Pack:
    specs, data, progress, placement = cloudpickle.loads(file.read_bytes())
    return Pack(specs, joblib.load(data, mmap_mode="r"), progress, placement=placement)
