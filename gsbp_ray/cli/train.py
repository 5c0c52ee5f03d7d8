import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from gsbp_api import ray_jobs
from gsbp_api.launch_watch import LaunchWatch, restart_notice
from gsbp_api.ray_jobs import RayJobs, RayUnavailableError
from gsbp_ray.cli.display import JobBars, console, invitation
from gsbp_ray.cli.runtime_env import load_runtime_env
from gsbp_ray.cli.tables import summary_table
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.records.causes import Cause, strongest_stop
from gsbp_ray.records.run import Result, Run, Status
from gsbp_ray.runs.duration import Duration
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.lifecycle import Action, decide
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.data_roots import locate
from gsbp_ray.spec.job import total_of
from gsbp_ray.spec.reading import load_spec

# How long a job is followed while its cluster does not answer.
PATIENCE_S = 120


def run_job(
    spec_path: Path, ray_address: str | None, location: str | None, runtime_env: Path | None
) -> int:
    spec, storage = load_spec(spec_path), Storage(location)
    if ray_address is None:  # the workers see what this process sees
        for place, path in spec.paths().items():
            locate(".".join(place), path, None)
    return follow_run(lambda _: Run(spec=spec), storage, ray_address, runtime_env)


def follow_run(
    run_for_gpus: Callable[[int], Run],
    storage: Storage,
    ray_address: str | None,
    runtime_env: Path | None,
    joined: JoinCode | None = None,
) -> int:
    """Returns the exit code."""
    try:
        with ray_jobs.connect(ray_address, storage, load_runtime_env(runtime_env)) as ray:
            # First, since an unreachable cluster should leave no run behind.
            run = run_for_gpus(int(total_of(ray.nodes())["GPU"]))
            spec, folder = run.spec, storage.create(run)
            console.print(f"Run {folder.id} in {storage.location}", soft_wrap=True)
            if joined:
                folder.hub().write_code(joined)
            elif spec.sites:
                console.print(invitation(spec, folder.hub().read_code()), soft_wrap=True)
            with JobBars({folder.id: spec.name}) as bars:
                result, status = _Follower(ray, storage, bars).follow(Launch(folder, run))
    except RayUnavailableError as error:
        raise SetupError(str(error)) from error

    if status:
        console.print(summary_table({spec.name: status.summary}))
    if result.state != "succeeded":
        print(
            f"{'This site' if joined else 'The job'} {result.state}: {result.reason}",
            file=sys.stderr,
        )
    if spec.script:
        console.print(f"The script's folder: {folder.script_folder()}", soft_wrap=True)
    elif result.cause is not Cause.STORAGE and folder.has_model():
        console.print(f"Model: {folder.path}/{folder.model_name()}", soft_wrap=True)
    return int(result.state != "succeeded")


class _Follower:
    def __init__(self, ray: RayJobs, storage: Storage, bars: JobBars) -> None:
        self._ray, self._storage, self._bars = ray, storage, bars
        self._stop: Cause | None = None
        self._without_ray = Duration()
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self._note_signal)

    def follow(self, launch: Launch) -> tuple[Result, Status | None]:
        folder = launch.folder
        self._ray.submit(self._storage, launch)
        watch = LaunchWatch(folder, launch.run.spec.cluster, self._ray, launch)
        while True:
            time.sleep(0.5)
            decision = decide(watch.observe(self._stop))
            cause, text = decision.reason or (None, None)
            shown = watch.status or Status()
            self._bars.show(folder.id, decision.state, text, shown.progress, shown.summary)
            if decision.action is Action.END:
                return watch.end(decision), watch.status
            if decision.action is Action.RESTART:
                console.print(f"Note: {restart_notice(decision)}.", soft_wrap=True)
                return self.follow(watch.restart(decision))
            if self._stop:
                watch.ask_to_stop(self._stop)
            away = self._without_ray.of(text if cause is Cause.NO_RAY else None)
            if away and away.seconds > PATIENCE_S:
                raise RayUnavailableError(away.value)

    def _note_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._stop:
            self._stop = Cause.FORCED
            signal.signal(signal.SIGINT, signal.default_int_handler)
            print("Stopping by force. Ctrl-C again leaves at once.", file=sys.stderr)
        elif number == signal.SIGINT:
            self._stop = Cause.REQUESTED
            print("Stopping, and saving the model. Ctrl-C again does not wait.", file=sys.stderr)
        else:
            self._stop = strongest_stop(self._stop, Cause.TERMINATED)
