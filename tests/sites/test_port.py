"""What a hub's port lets through, and its folder."""

import dataclasses
import json
import os
import pickle
import re
import socket
import stat
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
import zmq

from gsbp_ray import ExchangeError, SetupError
from gsbp_ray.doctor.link_check import check_link
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.exchange.hub.protocol import link as hub_link
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.link import next_parcel, visiting
from gsbp_ray.exchange.hub.protocol.wire import MAX_MESSAGE_BYTES, pieces_of
from gsbp_ray.runs.store.hub_folder import HubFolder
from gsbp_ray.spec.sites import Address
from harness.service import BIN, REPOSITORY, clean_environment, wait_until
from harness.sites import LiveHub
from tests.sites.scripts import final_results, train
from tests.support.relay import relayed
from tests.support.servers import free_port


@pytest.fixture(scope="module")
def idle_hub(tmp_path_factory):
    with LiveHub(tmp_path_factory.mktemp("hub")) as hub:
        yield hub


@pytest.fixture
def code(idle_hub):
    return JoinCode.parse(idle_hub.code)


@pytest.mark.parametrize("key", ["hub_key", "site_secret"])
def test_a_wrong_code_gets_nothing(code, key):
    wrong = dataclasses.replace(code, **{key: zmq.curve_keypair()[0]})
    [finding] = check_link(wrong.reveal())
    assert not finding.ok
    assert "does not accept this join code" in finding.text


def test_a_site_with_a_wrong_code_is_told_so(idle_hub, code):
    wrong = dataclasses.replace(code, site_secret=zmq.curve_keypair()[1]).reveal()
    with pytest.raises(SetupError, match="does not accept this join code"):
        idle_hub.site(train_with, wrong).result()


def train_with(_, code):
    return train(code)


def test_a_client_without_keys_gets_nothing(code):
    with zmq.Context.instance().socket(zmq.DEALER) as plain:
        plain.linger = 0
        plain.connect(f"tcp://{code.address}")
        plain.send(next(pieces_of(m.Parcel(m.Ping(10)))))
        assert not plain.poll(500)


def test_the_doctor_measures_a_link_and_says_why_there_is_none(code, monkeypatch):
    assert [(f.topic, f.ok) for f in check_link(f" {code.reveal()}\r\n")] == [
        ("hub", True),
        ("link", True),
    ]
    [cut_short] = check_link(code.reveal()[:50])
    assert "not a whole join code" in cut_short.text
    monkeypatch.setattr("gsbp_ray.doctor.link_check._CONNECT_S", 0.3)
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        elsewhere = dataclasses.replace(code, address=Address(*other.getsockname())).reveal()
        assert "nothing listens at 127.0.0.1" in next(check_link(elsewhere)).text
        other.listen()
        assert "does not answer as a hub does" in next(check_link(elsewhere)).text


def test_another_version_is_refused_by_name(code, monkeypatch):
    monkeypatch.setattr(hub_link, "own_version", lambda: "gsbp-ray 0.0.1 (protocol 0)")
    with (
        pytest.raises(
            SetupError, match=r"the hub runs gsbp-ray .*, and this site 'gsbp-ray 0\.0\.1"
        ),
        visiting(code, 10),
    ):
        pass


def test_a_message_over_the_limit_is_refused_at_its_first_piece(code):
    with visiting(code, 10) as (link, _):
        link._socket.send(next(pieces_of(m.Parcel(m.Ping(), bytes(MAX_MESSAGE_BYTES + 1)))))
        with pytest.raises(SetupError, match="over the limit of 16,777,216"):
            next_parcel(link, 10)


@pytest.mark.parametrize("content", [b"", pickle.dumps({"a": 1}), b"\x93\xc0\x00\xc4\x00"])
def test_what_is_no_message_is_refused_and_the_hub_lives_on(code, content):
    with visiting(code, 10) as (link, _):
        link._socket.send(content)
        with pytest.raises(SetupError):
            next_parcel(link, 10)
        link.send(m.Parcel(m.Ping(3)))
        assert next_parcel(link, 10).body == bytes(3)


def test_a_site_gives_up_on_a_hub_that_never_comes(idle_hub, code):
    absent = dataclasses.replace(code, address=Address("127.0.0.1", free_port())).reveal()
    with pytest.raises(ExchangeError, match=r"no hub for 0\.5 s: nothing listens"):
        idle_hub.site(train_briefly, absent).result()


def train_briefly(_, code):
    return train(HubAccess(code, timeout_s=0.5))


def test_sites_listen_nowhere_and_work_through_a_tunnel_that_breaks(hub, tmp_path):
    stop, direct = tmp_path / "stop", hub.code
    with relayed(direct) as tunnel:
        first = hub.site(train, until=stop, step_s=0.005)
        wait_until(hub.folder.read_incarnations)
        hub.code = tunnel.address
        second = hub.site(train, until=stop, step_s=0.005)
        hub.await_round_with([0, 1])
        for site in first, second:
            assert [c.status for c in psutil.Process(site.pid).net_connections()] == ["ESTABLISHED"]
        tunnel.is_down = True
        hub.await_round_with([0])
        tunnel.is_down = False
        hub.await_round_with([0, 1])
        stop.touch()
        final_results(hub, [first, second])


def test_the_keys_are_the_owners_alone_and_stay_out_of_everything_else(hub, capfd):
    final_results(hub, [hub.site(train, 5) for _ in range(2)])
    code = JoinCode.parse(hub.code)
    secrets = hub.code[6:90].encode(), code.site_secret
    files = [path for path in hub.folder.path.rglob("*") if path.is_file()]
    telling = [path for path in files if any(secret in path.read_bytes() for secret in secrets)]
    assert sorted(path.name for path in telling) == ["hub.json", "join-code"]
    assert all(stat.S_IMODE(path.stat().st_mode) == 0o600 for path in telling)
    assert not any(
        secret.decode() in repr(code) + "".join(capfd.readouterr()) for secret in secrets
    )


def test_a_folder_in_use_of_a_later_format_or_with_other_weights_is_refused(idle_hub, tmp_path):
    with pytest.raises(SetupError, match="another hub is using"):
        HubFolder(idle_hub.folder.path).hold()
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(SetupError, match=r"holds weights, but no hub\.json"):
        HubFolder(tmp_path).create()
    (tmp_path / "hub.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(SetupError, match="has format 3"):
        HubFolder(tmp_path).create()


SCRIPT = """
import sys, torch, gsbp_ray
from tests.support.scripts import loss_of, mlp
model = mlp()
optimizer = gsbp_ray.CompressedOptimizer(torch.optim.AdamW(model.parameters()), model, ratio=20)
for step in range(30):
    optimizer.zero_grad()
    loss_of(model, optimizer.site, step).backward()
    optimizer.step()
    gsbp_ray.log(loss=0.5)
assert "ray" not in sys.modules
"""


@pytest.mark.full
def test_only_finishing_ends_a_run_and_the_command_says_how_that_is_doing(tmp_path):
    def status(*flags):
        return subprocess.check_output([*command, "--status", *flags], text=True)

    def run(*words):
        variables = os.environ | {"GSBP_JOIN": code}
        return subprocess.run(words, env=variables, cwd=REPOSITORY, check=False).returncode

    with closing(socket.socket()) as probe:
        if not probe.connect_ex(("127.0.0.1", 7070)):
            pytest.skip("the default port is taken")
    command = BIN / "gsbp", "hub", "--sites", "1", "--home", tmp_path
    with subprocess.Popen(
        command, env=clean_environment(), stdout=subprocess.PIPE, text=True
    ) as hub:
        try:
            code = hub.stdout.readline().strip()
            assert code == (tmp_path / "join-code").read_text().strip()
            assert [c.laddr for c in psutil.Process(hub.pid).net_connections()] == [
                ("127.0.0.1", 7070)
            ]
            assert run(sys.executable, "-c", SCRIPT) == 0
            assert run(BIN / "gsbp", "run", sys.executable, "-c", SCRIPT + "exit(1)") == 1
            assert hub.poll() is None
            assert json.loads(status("--json"))["is_running"]
            assert run(BIN / "gsbp", "run", sys.executable, "-c", SCRIPT) == 0
            assert hub.wait(60) == 0
        finally:
            hub.kill()
    assert re.match(r"Step 30, finished.\n  Site 0 \(.*\): left, steps 30, .*loss 0.5", status())
    assert status().endswith("No hub is running on this folder.\n")


@pytest.mark.full
def test_a_name_with_only_an_ipv6_address_is_reached(tmp_path):
    (tmp_path / "hosts").write_text("::1 only-six\n")
    lines = [
        f"mount --bind {tmp_path}/hosts /etc/hosts; ip link set lo up",
        f"{BIN}/gsbp hub --listen [::1]:7070 --advertise only-six:7070 --home hub &",
        "trap 'kill $!' EXIT; until [ -s hub/join-code ]; do kill -0 $!; sleep 0.2; done",
        f"{BIN}/gsbp doctor --join $(cat hub/join-code)",
    ]
    command = "unshare", "--net", "--mount", "sh", "-fec", "\n".join(lines)
    said = subprocess.check_output(command, env=clean_environment(), cwd=tmp_path, text=True)
    assert "Mbit/s up" in said
