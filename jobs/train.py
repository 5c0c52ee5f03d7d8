"""Runs a job spec on the Ray cluster that this script was submitted to.

    ray job submit --working-dir . -- python jobs/train.py jobs/digits-gsbp.yaml

The run shows in any gsbp service that shares its storage.
"""

import argparse
import sys
from pathlib import Path

from gsbp_ray.errors import SetupError
from gsbp_ray.records.run import Run
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.reading import load_spec


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a gsbp-ray job spec on this Ray cluster.")
    parser.add_argument("spec", type=Path, help="a YAML or JSON file")
    parser.add_argument("--storage", help="a shared folder or s3:// address (or GSBP_STORAGE)")
    arguments = parser.parse_args()
    try:
        storage = Storage(arguments.storage)
        folder = storage.create(Run(spec=load_spec(arguments.spec)))
    except (SetupError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Run {folder.id} in {storage.location}", flush=True)
    if folder.require_run().spec.sites:  # not the code itself, since this goes into Ray's log
        print(f"Its join code is in {folder.path}/hub/join-code", flush=True)

    from gsbp_ray.cluster.driver.launch import Driver  # after the checks: Ray loads slowly

    Driver(storage, folder.id).run()


if __name__ == "__main__":
    main()
