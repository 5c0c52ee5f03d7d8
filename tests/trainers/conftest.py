import pytest

from harness.service import REPOSITORY, python_path


@pytest.fixture(scope="package")
def ray(tmp_path_factory):
    """A client of an embedded head."""
    from gsbp_api import ray_jobs
    from gsbp_ray.runs.storage import Storage

    variables = {
        "PYTHONPATH": python_path(REPOSITORY, REPOSITORY / "examples"),
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    }
    storage = Storage(str(tmp_path_factory.mktemp("runs")))
    with ray_jobs.connect(None, storage, {"env_vars": variables}) as jobs:
        yield jobs
