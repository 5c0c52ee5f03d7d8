import json
import tarfile
from functools import cache
from pathlib import Path

import pytest

from tests.released.answers import answer, serve_without_ray

FIXTURES = Path(__file__).parent
RELEASES = "fbc7a37", "e02dd01", "57259ca", "e1f93b6"


def unpack(release, folder):
    with tarfile.open(FIXTURES / release / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="package", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="package")
def stored_by(tmp_path_factory):
    """For a release, the folder with all that it wrote, and what it made of it."""
    return cache(lambda release: unpack(release, tmp_path_factory.mktemp("stored")))


@pytest.fixture(scope="package")
def jobs(release, stored_by):
    return json.loads((stored_by(release) / "jobs.json").read_text())


@pytest.fixture(scope="package")
def service(release, tmp_path_factory):
    """Today's service, on its own copy of the released one's database and run folders."""
    with serve_without_ray(unpack(release, tmp_path_factory.mktemp("served")) / "home") as service:
        yield service


@pytest.fixture(scope="package")
def first_answers(service, jobs):
    """Tests that change the service's jobs ask for this, so that it is taken before they do."""
    return {path: answer(service, path) for path in jobs["answers"]}
