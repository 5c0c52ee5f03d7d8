"""For methods whose rule was improved after a release. A saved run keeps the rule it began with."""

from typing import Any

from gsbp_ray.compression.method import HasProgress


class Revised(HasProgress):
    """Revision 1 is the first release's rule, whose states name no revision."""

    revision = 2

    def configure(self) -> None:
        """Work out all that depends on `revision`."""

    def progress(self) -> dict[str, Any]:
        return {"revision": self.revision}

    def load_progress(self, progress: dict[str, Any]) -> None:
        self.revision = progress.get("revision", 1)
        self.configure()
