import json
import tarfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from tests.released.answers import answer, serve_without_ray

FIXTURES = Path(__file__).parent
RELEASES = "fbc7a37", "e02dd01", "57259ca", "e1f93b6"


def of_release(release, *more):
    """A test's parameters. `make test` takes the latest release, and `make test-full` the rest."""
    return pytest.param(release, *more, marks=[pytest.mark.full] * (release != RELEASES[-1]))


def unpack(release, folder):
    with tarfile.open(FIXTURES / release / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="package", params=list(map(of_release, RELEASES)))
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
def served(stored_by, tmp_path_factory):
    """For a release, today's service on a copy of what it stored, and the first answers of that."""

    @cache
    def start(release):
        home = unpack(release, tmp_path_factory.mktemp("served")) / "home"
        service = stack.enter_context(serve_without_ray(home))
        paths = json.loads((stored_by(release) / "jobs.json").read_text())["answers"]
        return service, {path: answer(service, path) for path in paths}

    with ExitStack() as stack:
        yield start


@pytest.fixture
def service(served, release):
    return served(release)[0]


@pytest.fixture
def first_answers(served, release):
    """From before any test has changed the service's jobs."""
    return served(release)[1]
