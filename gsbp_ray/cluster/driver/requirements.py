"""A script's requirements, as a Ray runtime environment for its workers."""

import hashlib
import logging
from functools import partial
from typing import Any

import ray

from gsbp_ray.cluster.node_checks import nodes_for_workers, on_nodes
from gsbp_ray.errors import SetupError
from gsbp_ray.records.run import Run
from gsbp_ray.spec.data_roots import locate

logger = logging.getLogger(__name__)

_OPTIONS = "--disable-pip-version-check", "--no-cache-dir"  # as Ray has them


def install_requirements(run: Run) -> dict[str, Any]:
    """On every node, before the workers, whose start would hide why it failed."""
    if not (run.spec.script and run.spec.script.requirements):
        return {}
    nodes = nodes_for_workers(run)
    for found in on_nodes(nodes[:1], partial(_describe, run)).values():
        if isinstance(found, str):
            raise SetupError(found)
        path, version = found
        inherited = ray.get_runtime_context().runtime_env.get("pip") or {}
        # pip reads the file itself, in any encoding. Ray keeps an environment for each version.
        pip = {
            "packages": [*inherited.get("packages", []), f"# {version}"],
            "pip_install_options": [*inherited.get("pip_install_options", _OPTIONS), "-r", path],
        }
        environment = {
            "pip": inherited | pip,
            "config": {"setup_timeout_seconds": round(run.spec.cluster.setup_timeout_s)},
        }
        logger.info(f"Installing {run.spec.script.requirements}, unless a node has it already.")
        try:
            on_nodes(nodes, lambda: None, runtime_env=environment)
        except ray.exceptions.RuntimeEnvSetupError as error:
            logger.error(str(error))
            lines = [line.strip() for line in str(error).strip().splitlines()]
            cause = next((line for line in reversed(lines) if "ERROR" in line), lines[-1])
            raise SetupError(f"script.requirements: {cause[:500]}") from error
        return environment
    raise SetupError("script.requirements: the node that was to read them is gone")


def _describe(run: Run) -> tuple[str, str] | str:
    """The file's path and digest, or else what is wrong."""
    script = run.spec.script
    assert script
    try:
        folder = locate("script.path", script.path, run.data_roots).parent
        path = locate("script.requirements", str(folder / str(script.requirements)), run.data_roots)
        version = hashlib.sha256(path.read_bytes()).hexdigest()
    except (SetupError, OSError) as error:
        return str(error)
    return str(path), version
