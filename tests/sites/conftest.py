from contextlib import ExitStack

import pytest

from harness.sites import LiveHub


@pytest.fixture
def start_hub(tmp_path):
    with ExitStack() as stack:
        yield lambda home="hub", **spec: stack.enter_context(LiveHub(tmp_path / home, **spec))


@pytest.fixture
def hub(start_hub):
    return start_hub()
