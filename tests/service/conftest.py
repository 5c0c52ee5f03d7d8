import socket
from contextlib import ExitStack

import pytest

from harness.service import serve
from tests.support.servers import postgres


@pytest.fixture(scope="package")
def no_ray():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        yield "--ray-address", f"http://127.0.0.1:{closed.getsockname()[1]}"


@pytest.fixture(scope="package", params=["sqlite", pytest.param("pg", marks=pytest.mark.full)])
def service(request, tmp_path_factory, no_ray):
    """A real service whose Ray is out of reach, so that jobs stay in the queue."""
    home = tmp_path_factory.mktemp("home")
    flags = [*no_ray, "--data-root", home / "data", "--allow-module", "ours"]
    flags += ["--allow-remote-code", "trusted/model"]
    with ExitStack() as stack:
        if request.param == "pg":
            flags += ["--database", stack.enter_context(postgres())[0]]
        yield stack.enter_context(serve(home, *flags))
