import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from gsbp_api.access import Access, is_loopback
from gsbp_api.server import Server, running_server
from gsbp_ray.cli.runtime_env import load_runtime_env
from gsbp_ray.runs.recording.log_capture import log_to_stderr
from gsbp_ray.runs.storage import Storage, default_home
from gsbp_ray.spec.data_roots import as_root


def access_for(
    host: str,
    data_roots: list[Path],
    script_roots: list[Path],
    modules: list[str],
    models: list[str],
    variables: list[str],
) -> Access:
    roots, scripts = ([as_root(root) for root in each] for each in (data_roots, script_roots))
    # Taken out, so that no process of ours inherits it.
    token = os.environ.pop("GSBP_TOKEN", "").strip() or None
    # A caller on this machine could read any path anyway; one from elsewhere could not.
    return Access(
        token,
        roots if roots or not is_loopback(host) else None,
        modules,
        models,
        scripts,
        variables,
    )


def run_service(
    host: str,
    port: int,
    home: Path | None,
    database: str | None,
    access: Access,
    ray_address: str | None,
    storage: str | None,
    runtime_env: Path | None,
) -> None:
    log_to_stderr()
    home, environment = (home or default_home()).expanduser(), load_runtime_env(runtime_env)
    server = running_server(
        host, port, home, Storage(storage, home), access, ray_address, environment, database
    )
    with server as started:
        serve_until_interrupted(started)


def serve_until_interrupted(server: Server) -> None:
    ray = server.service.ray
    print(f"Runs are kept in {server.service.store.storage.location}")
    if ray.token_path:
        print("For Ray's own commands, such as `ray job submit`:")
        print(f"  export RAY_ADDRESS={ray.address} RAY_AUTH_TOKEN_PATH={ray.token_path}")
    print(f"Serving on {server.url} (Ctrl-C ends it)", flush=True)
    with suppress(KeyboardInterrupt):
        while server.thread.is_alive():
            time.sleep(0.5)
        sys.exit("error: the web server has ended")
