"""Jobs that download, from a server on loopback that stands in for the publishers'."""

import gzip
import hashlib
import os
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from torchvision import datasets, models

from gsbp_ray.errors import SetupError
from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.local_run import create_run, load_model
from harness.ranks import run_ranks
from tests.support.language import text_data

BRIEF = {"training": {"batch_size": 4, "max_steps": 2}, "compression": {"method": "dense"}}
PRETRAINED = {
    "model": {"name": "squeezenet1_1", "weights": "DEFAULT", "freeze": ["features.0"]},
    "data": {"image_size": 32},
}


@pytest.fixture
def server(tmp_path):
    """Yields its folder, its address, and the paths that it is asked for."""
    (folder := tmp_path / "served").mkdir()
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as running:
        threading.Thread(target=running.serve_forever).start()
        yield folder, f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def train_against(rank, run, address, weights_name, resources):
    assert "huggingface_hub.constants" not in sys.modules, "it would keep the real hub's address"
    home = os.path.dirname(run.path)
    os.environ.update(
        TORCH_HOME=home, GSBP_CACHE=home, HF_HOME=home, HF_ENDPOINT=address, no_proxy="*"
    )
    models.SqueezeNet1_1_Weights.DEFAULT.value.url = f"{address}/{weights_name}"
    datasets.MNIST.mirrors, datasets.MNIST.resources = [f"{address}/"], resources
    Trainer(run.read_run(), run, TorchTransport(), torch.device("cpu"), 0).train()


def train(tmp_path, address, weights_name="", resources=(), **spec):
    run = create_run(tmp_path / "runs", **BRIEF | spec)
    run_ranks(2, train_against, run, address, weights_name, list(resources))
    return run


def test_weights_are_fetched_once_for_a_node_and_a_failure_is_named(tmp_path, server):
    folder, address, asked = server
    torch.save(given := models.squeezenet1_1().state_dict(), draft := tmp_path / "weights")
    name = f"net-{hashlib.sha256(draft.read_bytes()).hexdigest()[:8]}.pth"
    with pytest.raises(SetupError, match=r"cannot download DEFAULT of squeezenet1_1 .*404"):
        train(tmp_path, address, name, **PRETRAINED)
    (folder / name).write_bytes(draft.read_bytes()[:1000])
    with pytest.raises(SetupError, match=r"the file is not DEFAULT .* invalid hash"):
        train(tmp_path, address, name, **PRETRAINED)
    draft.replace(folder / name)
    asked.clear()
    trained = load_model(train(tmp_path, address, name, **PRETRAINED))
    assert torch.equal(trained["features.0.weight"], given["features.0.weight"])
    assert asked == [f"/{name}"]


def test_a_named_set_is_fetched_once_for_a_node_and_a_failure_is_named(tmp_path, server):
    (folder, address, asked), files = server, {}
    for split, count in {"train": 20, "t10k": 6}.items():
        for kind, shape in {"images-idx3": (count, 28, 28), "labels-idx1": (count,)}.items():
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            files[f"{split}-{kind}-ubyte.gz"] = gzip.compress(header + bytes(int(np.prod(shape))))
    resources = [(name, hashlib.md5(content).hexdigest()) for name, content in files.items()]
    with pytest.raises(SetupError, match=r"cannot download mnist; put a copy .*404"):
        train(tmp_path, address, resources=resources, data={"name": "mnist"})
    for name, content in files.items():
        (folder / name).write_bytes(content)
    asked.clear()
    [record] = train(tmp_path, address, resources=resources, data={"name": "mnist"}).metrics.read()
    assert record.eval_samples == 6
    assert set(asked) == {f"/{name}" for name in files}
    assert len(asked) <= 2 * len(files), "torchvision asks for each file's headers first"


def test_a_model_that_the_hub_lacks_is_named(tmp_path, server):
    with pytest.raises(SetupError, match="cannot load hf:no/model; put its folder on every node"):
        train(tmp_path, server[1], model={"name": "hf:no/model"}, data=text_data(tmp_path))
    assert any("no/model" in path for path in server[2])
