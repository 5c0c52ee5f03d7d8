"""Runs on a real S3 server, through a relay that counts requests and can fail."""

import json
import re
import time

import botocore.session
import numpy as np
import pytest
import torch
from pyarrow import fs

from gsbp_ray.errors import SetupError
from gsbp_ray.records.run import Run, Status
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.workloads.tasks import open_task
from harness.service import serve, wait_until
from tests.full.scenarios import assert_as_if_undisturbed, await_new_checkpoint, steerable_spec
from tests.support.browser import browsing, press
from tests.support.language import sentences
from tests.support.relay import relayed
from tests.support.servers import s3

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3(tmp_path_factory.mktemp("store") / "s3") as found:
        yield found


@pytest.fixture
def relay(server, monkeypatch):
    for name, value in server[1].items():
        monkeypatch.setenv(name, value)
    with relayed(server[0]) as made:
        yield made


def test_a_small_file_is_one_request_and_a_replaced_one_is_never_read_mixed(server, relay):
    folder = Storage(relay.address).create(Run(spec=JobSpec()))
    assert relay.requests == [f"PUT /bucket/runs/{folder.id}/run.json"]
    direct, longer = Storage(server[0]).folder(folder.id), Status(notice="long" * 99)

    direct.write_status(Status())
    relay.before = lambda line: line.startswith("GET") and direct.write_status(longer)
    assert folder.read_status() == longer
    assert [line[:3] for line in relay.requests[1:]] == ["HEA", "GET"] * 2

    direct.write_model(bytes(3 * 2**20))
    pieces = folder.read_model()
    next(pieces)
    direct.write_model(b"!" * (3 * 2**20 + 1))
    with pytest.raises(OSError, match="was replaced while it was read"):
        list(pieces)
    direct.remove()


def test_an_outage_does_no_harm_and_an_idle_run_costs_few_reads(relay, tmp_path):
    (tmp_path / "slow").touch()
    with serve(tmp_path, "--allow-module", "tests.full", "--storage", relay.address) as service:
        job_id = service.submit(steerable_spec(tmp_path, max_failures=0))
        await_new_checkpoint(service, job_id)
        relay.is_down = True
        wait_until(lambda: "the storage failed" in service.client.get("/healthz").text)
        time.sleep(6)
        relay.is_down = False
        (tmp_path / "slow").unlink()
        assert_as_if_undisturbed(service, job_id, tmp_path)

        (tmp_path / "faults").write_text("hang")
        job_id = service.submit(steerable_spec(tmp_path, min_workers=1))
        wait_until(lambda: service.job(job_id)["progress"]["step"] == 22)
        with (
            browsing(str(service.client.base_url), f"#/jobs/{job_id}") as (page, _),
            service.client.stream("GET", f"/v1/jobs/{job_id}/events") as events,
        ):
            page.get_by_label("Chart: Workers").locator("canvas").wait_for()
            relay.requests.clear()
            page.wait_for_timeout(30_000)
            reads = [line for line in relay.requests if line.startswith(("GET", "HEAD"))]
            assert 0 < len(reads) < 2 * 30

            relay.is_down = True
            page.on("dialog", lambda dialog: dialog.accept())
            for button in ("Stop", "Force stop"):
                press(page, button)
                page.locator("h1 .state", has_text="stopping").wait_for()
            assert json.loads(events.read().split(b"data: ")[-1])["cause"] == "forced"
            wait_until(lambda: not service.processes("ray::RayTrainWorker"), 60)


def test_an_upload_that_fails_leaves_no_parts(server, relay):
    folder = Storage(relay.address).create(Run(spec=JobSpec()))
    endpoint = re.search(r"127\.0\.0\.1:\d+", server[0])[0]
    direct = botocore.session.get_session().create_client("s3", endpoint_url=f"http://{endpoint}")

    def fail_an_upload():
        relay.before = lambda line: setattr(
            relay, "is_down", "partNumber=2" in line or relay.is_down
        )
        with pytest.raises(OSError, match="AWS Error"):
            folder.write_model(bytes(25 * 2**20))
        relay.before, relay.is_down = lambda line: None, False
        assert direct.list_multipart_uploads(Bucket="bucket").get("Uploads")

    for mend in lambda: folder.write_status(Status()), Storage(server[0]).folder(folder.id).remove:
        fail_an_upload()
        mend()
        assert not direct.list_multipart_uploads(Bucket="bucket").get("Uploads")


def test_text_and_tokens_are_read_from_the_store(server, relay, tmp_path):
    files, root = fs.FileSystem.from_uri(server[0].replace("/runs", "/corpus"))
    tokens = np.random.default_rng(0).integers(257, size=2**22, dtype=np.uint16)
    for name, content in ("tokens/a.bin", tokens), ("text/a.txt", "".join(sentences(99)).encode()):
        with files.open_output_stream(f"{root}/{name}") as file:
            file.write(content)
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(content)

    def first_sequence(path, roots=None, **data):
        spec = JobSpec(model={"name": "gpt-mini"}, data={"name": "text", "path": str(path), **data})
        return open_task(spec, torch.device("cpu"), roots).data.train[0][0].tolist()

    for name, data in ("text", {}), ("tokens", {"token_type": "uint16"}):
        relay.requests.clear()
        address = relay.address.replace("/runs", f"/corpus/{name}")
        assert first_sequence(address, **data) == first_sequence(tmp_path / name, **data)
    assert sum("a.bin" in line and line.startswith("GET") for line in relay.requests) < 8  # of 16
    with pytest.raises(SetupError, match="outside the data roots"):
        first_sequence(address, [relay.address], **data)
