"""One job: its settings, and the parts that they come to."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from fl_dp.federated.assembly import Assembly, check_fit, put_together
from fl_dp.federated.job_settings import JobSettings
from fl_dp.federated.plugin_checks import check_plugins


@dataclass(frozen=True)
class Job(JobSettings):
    """One training run's settings, which it assembles once. It holds no data."""

    def __getstate__(self) -> dict[str, Any]:
        """Only the settings go to another process, which assembles the job for itself."""
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    @cached_property
    def assembly(self) -> Assembly:
        """The job's parts and budget. Asking for it refuses settings that cannot go together."""
        check_plugins(self, self._unchecked_assembly.parts)
        check_fit(self, self._unchecked_assembly)
        return self._unchecked_assembly

    @property
    def server_adds_noise(self) -> bool:
        """Whether its mechanism adds the noise at the server, even if its trust forbids that."""
        return self._unchecked_assembly.server_adds_noise

    @cached_property
    def _unchecked_assembly(self) -> Assembly:
        return put_together(self)
