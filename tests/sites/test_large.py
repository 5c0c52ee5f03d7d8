"""What a hub does for a large model, on a small one with the limits lowered."""

import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

from gsbp_ray.compression.blocks import Blocks
from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.exchange.hub.protocol import wire as hub_wire
from gsbp_ray.exchange.hub.server import ledger, resources
from gsbp_ray.exchange.hub.server.reduction import Reducer
from gsbp_ray.records import file_bytes
from gsbp_ray.records.file_bytes import FileBytes
from gsbp_ray.transport.tensor_files import LazyTensors, pack, unpack
from harness import sites
from tests.sites.scripts import final_results, train


def as_if_large():
    file_bytes.MOST_HELD, hub_wire.PIECE_BYTES, ledger._LEAST_KEPT_BYTES = 1000, 512, 1000
    resources.MOST_MEMORY_SHARE, resources.LEAST_BLOCKS_OF_A_THREAD = 0, 4


def serve(*arguments, plain=sites._serve):
    as_if_large()
    plain(*arguments)


def site(code, *arguments, **keywords):
    as_if_large()
    return train(code, *arguments, **keywords)


def test_a_run_whose_state_is_in_files_outlives_its_hub_and_takes_a_late_site(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr(sites, "_serve", serve)
    with sites.LiveHub(tmp_path / "hub") as hub:
        started = [hub.site(site, until=tmp_path / "end", step_s=0.005) for _ in range(2)]
        hub.await_round_with([0, 1])
        started.append(hub.site(site, until=tmp_path / "end", step_s=0.005))
        hub.await_round_with([0, 1, 2])
        assert str(tmp_path / "hub") in Path(f"/proc/{hub.process.pid}/maps").read_text()
        hub.process.signal(signal.SIGKILL)
        hub.process.kill()
        (tmp_path / "hub/entries/.0123456789abcdef").write_bytes(b"half an entry")
        hub.start()
        while hub.await_round_with([0, 1, 2])["step"] < 210:
            pass
        (tmp_path / "end").touch()
        assert final_results(hub, started)[0].loss < 0.4
        assert not list((tmp_path / "hub/entries").iterdir())
    assert "fetched anew" not in capfd.readouterr().err


def test_threads_reduce_as_one_does(monkeypatch):
    torch.manual_seed(0)
    blocks, drawn, used = Blocks([6400, 100], torch.device("cpu")), torch.arange(0, 102, 2), set()
    records = torch.randint(150, 170, (3, 1, len(drawn), wire.record_size(2)), dtype=torch.uint8)

    def means():
        reducer = Reducer(blocks)
        return [reducer.mean(drawn, [(each, 0.3) for each in records], 2) for _ in range(3)]

    alone = means()
    monkeypatch.setattr(resources, "LEAST_BLOCKS_OF_A_THREAD", 4)
    monkeypatch.setattr(resources, "cores", lambda: 3)
    assert all(map(torch.equal, means(), alone))
    resources.on_all_cores(lambda part: used.add((part.start, part.stop)), 13)
    assert used == {(0, 4), (4, 8), (8, 13)}


def test_an_error_of_the_first_format_is_kept_to_a_unit():
    error = torch.randn(200, generator=torch.Generator().manual_seed(0))
    (reducer := Reducer(Blocks([128, 72], torch.device("cpu")))).load_exact(error)
    steps = wire.step_table(error.device)[reducer.error.scales.long()].repeat_interleave(64)
    kept = reducer.error.counts * steps[:200] / wire.ERROR_UNITS
    assert (kept - error).abs().max() < 0.05


def test_many_tensors_are_written_one_at_a_time_as_safetensors(monkeypatch):
    monkeypatch.setattr(file_bytes, "MOST_HELD", 100)
    tensors = {
        "tiny": torch.tensor(True),
        'näme "quoted"': torch.randn(7, 9).T,
        "none": torch.zeros(0, 3),
        "half": torch.randn(5).bfloat16(),
        "whole": torch.arange(40),
    }
    asked = []
    packed = pack(LazyTensors.of(tensors, lambda n: asked.append(n) or tensors[n]), {"step": "3"})
    assert (type(packed), asked) == (FileBytes, list(tensors))
    for read in safetensors.torch.load(packed[:]), dict(unpack(packed)):
        torch.testing.assert_close(read, tensors, rtol=0, atol=0)
    with pytest.raises(ValueError, match="header"):
        unpack(FileBytes.of([packed[:-1]]))
