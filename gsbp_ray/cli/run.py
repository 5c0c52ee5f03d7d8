"""`gsbp run`."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from typing import Any

from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.script.job import Notes, ScriptJob, die_with_parent
from gsbp_ray.spec.decisions import AUTO, require_supported
from gsbp_ray.spec.methods import MAX_RATIO, METHODS, parse_options, require_number
from gsbp_ray.spec.sites import require_fit_for_sites

_PASSED_ON = {
    getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
}


def run_compressed(
    command: list[str],
    settings: dict[str, Any],
    options: list[str],
    join: str | None,
    timeout_s: float,
) -> int:
    """Returns the command's exit code, or ends by the signal that has ended it."""
    compression = _checked({k: v for k, v in settings.items() if v is not None}, options, join)
    with tempfile.TemporaryDirectory(prefix="gsbp-run-") as folder:
        notes = Notes(folder)
        given: Any = {"compression": compression, "takes_over": True, "notes_folder": folder}
        job = dataclasses.replace(ScriptJob.current(), **given, timeout_s=timeout_s)
        variables = job.as_variables()
        code, was_signalled = _run(
            command, os.environ | variables | ({"GSBP_JOIN": join} if join else {})
        )
        if join and not (code or was_signalled) and (steps := notes.steps_at_leaving()):
            from gsbp_ray.exchange.hub.client.visits import end_run  # which few runs need

            end_run(join, steps)
        if not (code or notes.has_exchange()):
            print(
                "gsbp: nothing was compressed. No optimizer stepped on a model that several ranks "
                "train under DDP or fully_shard, and there was no hub to --join.",
                file=sys.stderr,
            )
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    return code


def _checked(settings: dict[str, Any], options: list[str], join: str | None) -> dict[str, Any]:
    """Here, since the script may take minutes to come to its first step."""
    if (ratio := settings.get("ratio", AUTO)) != AUTO:
        settings["ratio"] = _value_of(ratio)
        require_number("--ratio", settings["ratio"], 1, MAX_RATIO, otherwise="auto")
    own = {}
    for option in options:
        name, has_value, value = option.partition("=")
        if not has_value:
            raise SetupError(f"--option takes NAME=VALUE, and not {option!r}")
        own[name] = _value_of(value)
    if (method := settings["method"]) in METHODS:
        parse_options(method, own)
    elif ":" not in method:
        raise SetupError(f"--method must be module:Class, or one of {', '.join(METHODS)}")
    require_supported(method, *map(settings.get, ("ratio", "every", "delay")))
    if join:
        JoinCode.parse(join)
        require_fit_for_sites(method, settings.get("workers_per_replica"))
    return settings | own


def _value_of(text: str) -> Any:
    """A number, `true` or `false`. Anything else stays text."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _run(command: list[str], environment: dict[str, str]) -> tuple[int, bool]:
    """Returns its exit code, and whether it was asked to end."""
    was_signalled = False
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    try:
        child = subprocess.Popen(command, env=environment, preexec_fn=prepare, close_fds=False)
        while child.poll() is None:
            arrived = signal.sigwaitinfo(awaited)
            was_signalled |= arrived.si_signo in _PASSED_ON
            # What the terminal sends, such as Ctrl-C, has reached the command already.
            if arrived.si_signo in _PASSED_ON and arrived.si_pid:
                child.send_signal(arrived.si_signo)
        return child.returncode, was_signalled
    except FileNotFoundError as error:
        raise SetupError(f"there is no command {command[0]!r}") from error
    finally:
        while signal.sigtimedwait(awaited, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
