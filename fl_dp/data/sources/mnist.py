"""MNIST: LeCun, Cortes and Burges, CC BY-SA 3.0. Its own 10,000 test images are held out."""

import gzip
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from fl_dp.data.reading.download import Remote, read_each
from fl_dp.data.sources.arrays import Arrays
from fl_dp.data.splitting.held_out import as_given
from fl_dp.errors import require

_HOME = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_FILES = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}


@dataclass(frozen=True, kw_only=True)
class Mnist(Arrays):
    """Which digit a handwritten image of 28 × 28 pixels shows."""

    published: ClassVar = True
    centre: ClassVar = 255 * 0.1307  # the mean and standard deviation that are commonly used
    scale: ClassVar = 255 * 0.3081
    remotes: ClassVar = tuple(
        Remote("mnist", name, _HOME + name, f"md5:{md5}") for name, md5 in _FILES.items()
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_own_split()
        require(not self.test_path, "dataset.test_path", self.test_path, "MNIST has its own.")

    def arrays(self) -> Mapping[str, np.ndarray]:
        images, labels, test_images, test_labels = read_each(self.remotes, self.path, _parse)
        return {
            "inputs": np.concatenate([images, test_images])[:, None],
            "labels": np.concatenate([labels, test_labels]),
            "test": np.repeat([False, True], [len(labels), len(test_labels)]),
        }

    def held_out_places(self, frame: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
        return as_given(frame["test"].to_numpy(), self.split_seed)


def _parse(path: Path) -> np.ndarray:
    """Read an IDX file of bytes: a mark with the number of axes, their lengths, and the values."""
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(content, ">u4", content[3], offset=4).tolist()
    if content[:3] != b"\0\0\x08" or len(content) != 4 + 4 * len(shape) + math.prod(shape):
        raise ValueError("it is no whole IDX file of bytes")
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
