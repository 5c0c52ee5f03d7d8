"""A script's files and variables, through a real service that has no Ray."""

import io
import os
import zipfile

import pytest

from gsbp_api.client import Client, ServiceError
from harness.service import serve

SECRET = "hush-hush"


@pytest.fixture(scope="module")
def service(tmp_path_factory, no_ray):
    home = tmp_path_factory.mktemp("home")
    with serve(home, *no_ray, "--script-root", home, "--allow-env", "MY_*") as running:
        yield running


def test_files_are_listed_and_fetched_and_nothing_outside_their_folder(service, tmp_path):
    job_id = service.submit({"script": {"path": "sub/My_Train.py"}})
    assert [job["id"] for job in service.client.get("/v1/jobs?name=my_train").json()["items"]] == [
        job_id
    ]
    folder, name = service.home / "runs" / job_id / "script", 'deep/"é" #1?.html'
    (folder / "deep").mkdir(parents=True)
    (folder / name).write_text("saved")
    (folder / "last").symlink_to(name)
    (folder / "spec").symlink_to("../run.json")
    (folder / "up").symlink_to("..")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")

    client = Client(str(service.client.base_url))
    assert [(file.path, file.size) for file in client.files(job_id)] == [(name, 5), ("last", 5)]
    client.export_files(job_id, tmp_path / "one", only=name)
    assert (tmp_path / "one").read_text() == "saved"
    zipped = service.client.get(f"/v1/jobs/{job_id}/files?format=zip").content
    assert zipfile.ZipFile(io.BytesIO(zipped)).namelist() == [name, "last"]
    outside = "spec", "up/run.json", "../run.json", str(folder.parent / "run.json")
    for path in *outside, "pipe", "loop", "deep", "a\0":
        with pytest.raises(ServiceError, match="has no file"):
            client.export_files(job_id, tmp_path / "none", only=path)
    folder.rename(tmp_path / "elsewhere")
    folder.symlink_to(tmp_path / "elsewhere")
    assert client.files(job_id) == []


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"LD_PRELOAD": "a"}, "not started with --allow-env LD_PRELOAD"),
        ({"RANK": "0"}, "sets RANK itself"),
        ({"MY_A=B": SECRET}, "no name for a variable"),
        ({"MY_TOKEN": "(hidden)"}, "give it again"),
    ],
)
def test_a_variable_must_be_one_that_the_operator_allows(service, env, message):
    answer = service.client.post("/v1/jobs", json={"script": {"path": "a.py", "env": env}})
    assert (answer.status_code, message in answer.text, SECRET in answer.text) == (422, True, False)


def test_the_values_of_variables_are_kept_for_the_job_and_shown_nowhere(service):
    script = {"path": "a.py", "env": {"MY_TOKEN": SECRET}, "score": "loss", "goal": "minimize"}
    made = service.client.post("/v1/comparisons", json={"spec": {"script": script}})
    comparison, job = made.json()["id"], made.json()["entries"][0]["job_ids"][0]
    service.client.post(f"/v1/jobs/{job}/stop").raise_for_status()
    routes = ["/v1/jobs", f"/v1/jobs/{job}", f"/v1/jobs/{job}/events", f"/dashboard/clone/{job}"]
    routes += [f"/v1/comparisons/{comparison}/report", f"/dashboard/clone-comparison/{comparison}"]
    answers = [
        made,
        *map(service.client.get, routes),
        service.client.post(f"/v1/jobs/{job}/resume"),
    ]
    for answer in answers:
        assert ("MY_TOKEN" in answer.text, SECRET in answer.text) == (True, False), answer.url
    assert SECRET in (service.home / "runs" / job / "run.json").read_text()
