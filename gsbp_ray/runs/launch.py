"""One handing of a run to Ray: its own files, and whether it may still write the run's."""

from gsbp_ray.records.run import RUN_FORMAT, Heartbeat, Result, Run
from gsbp_ray.runs.store.folder import RunFolder
from gsbp_ray.spec.upgrades import launch_prefix


class ReplacedError(RuntimeError):
    pass


class Launch:
    def __init__(self, folder: RunFolder, run: Run) -> None:
        self.folder, self.run = folder, run
        self._files = folder.files
        self._prefix = launch_prefix(run.format, run.launch)

    @classmethod
    def latest(cls, folder: RunFolder) -> "Launch":
        return cls(folder, folder.require_run())

    @property
    def ray_job_id(self) -> str:
        return f"gsbp-{self.folder.id}-{self.run.launch}"

    def next(self, **changes: object) -> "Launch":
        """Replace this launch, with these changes to the run. The new one has yet to be started."""
        run = self.run.model_copy(
            update={"format": RUN_FORMAT, "launch": self.run.launch + 1, **changes}
        )
        self.folder.withdraw_stop()
        self.folder.write_run(run)
        self._files.remove("result.json")
        return Launch(self.folder, run)

    def require_current(self) -> None:
        """Comes before a write to the run's shared files. An `OSError` leaves the answer open."""
        try:
            latest = self.folder.require_run().launch
        except ValueError as error:  # as while a network disk is not mounted
            raise OSError(str(error)) from error
        if latest != self.run.launch:
            raise ReplacedError("the run has been launched again")

    def is_untouched(self) -> bool:
        """Whether no driver has taken it up, and nobody has stopped or ended it."""
        names = f"{self._prefix}heartbeat.json", f"{self._prefix}result.json", "stop"
        return not any(map(self._files.exists, names))

    def write_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._files.write_record(f"{self._prefix}heartbeat.json", heartbeat)

    def read_heartbeat(self) -> Heartbeat | None:
        return self._files.read_record(f"{self._prefix}heartbeat.json", Heartbeat)

    def write_result(self, result: Result) -> None:
        """A copy at the top of the folder is for people and their scripts."""
        for name in sorted({"result.json", f"{self._prefix}result.json"}, reverse=True):
            self._files.write_record(name, result, durable=True)

    def read_result(self) -> Result | None:
        return self._files.read_record(f"{self._prefix}result.json", Result)
