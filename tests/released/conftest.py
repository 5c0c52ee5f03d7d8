import json
import tarfile
from pathlib import Path

import pytest

from tests.released.answers import answer, serve_without_ray

RELEASE = Path(__file__).parent / "fbc7a37"


def _unpack(folder):
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="package")
def stored(tmp_path_factory):
    """All that the release wrote, and what it made of it."""
    return _unpack(tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="package")
def jobs(stored):
    return json.loads((stored / "jobs.json").read_text())


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    """Today's service, on its own copy of the released one's database and run folders."""
    with serve_without_ray(_unpack(tmp_path_factory.mktemp("served")) / "home") as service:
        yield service


@pytest.fixture(scope="package")
def first_answers(service, jobs):
    """Tests that change the service's jobs ask for this, so that it is taken before they do."""
    return {path: answer(service, path) for path in jobs["answers"]}
