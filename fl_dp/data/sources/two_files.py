"""Datasets that can take an official split, as a second file."""

from dataclasses import dataclass, field, replace
from typing import Any

from fl_dp.data.source import Source
from fl_dp.data.stages import Raw
from fl_dp.errors import FlDpError, require


@dataclass(frozen=True, kw_only=True)
class TwoFiles(Source):
    """A source whose held-out rows may be those of `test_path`, which is read as `path` is."""

    test_path: str | None = field(default=None, metadata={"neutral": True})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.test_path is not None:
            self.require_own_split()
            advice = "give the training rows' file as dataset.path."
            require(self.path, "dataset.test_path", self.test_path, advice)

    def read_all(self) -> Raw:
        train = self.read_with_inputs()
        if self.test_path is None:
            return train
        changes: Any = {"path": self.test_path, "test_path": None}
        changes |= {"member": None} if hasattr(self, "member") else {}
        try:
            return train.before(replace(self, **changes).read_with_inputs())
        except FlDpError as error:
            message = str(error).replace("name one in dataset.member", "unpack the held-out one")
            raise FlDpError(message.replace("dataset.path=", "dataset.test_path=")) from error
