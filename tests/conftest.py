import os

import pytest

# They start first, so that no worker is left alone with one at the end.
LONGEST = (
    "full/test_worker_faults.py",
    "full/test_service_faults.py",
    "docs/test_walkthroughs.py",
    "service/test_on_ray.py",
    "trainers/test_contract.py",
    "full/test_elastic.py",
    "full/test_two_nodes.py",
    "full/test_dashboard.py",
    "full/test_object_store.py",
    "full/test_sites.py",
    "service/test_schemathesis.py",
    "script/test_jobs.py",
    "compression/test_contract.py",
    "workloads/test_models.py",
    "jobs/test_checkpoints.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {f"tests/{path}": place for place, path in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@pytest.fixture(scope="session", autouse=True)
def _shared_machine(request, tmp_path_factory):
    from harness.ranks import preload

    os.environ.pop("GSBP_CACHE", None)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.update(RAY_worker_niceness="0")  # or the other tests starve Ray's workers
    preload(*dict.fromkeys(item.module.__name__ for item in request.session.items))
