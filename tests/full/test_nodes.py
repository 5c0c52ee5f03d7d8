"""Two nodes of two workers each, in network namespaces, against the interface counters."""

import json

import pytest

from harness.hosts import run_on, two_hosts

pytestmark = pytest.mark.full


def traffic(form, workers_per_replica=None):
    with two_hosts() as hosts:
        arguments = "-m", "tests.full.link_traffic", form, json.dumps(workers_per_replica)
        report = json.loads(run_on(hosts, 2, *arguments).splitlines()[-1])
    assert len(set(report["digests"])) == 1
    return report


@pytest.mark.parametrize("form", ["optimizer", "hook"])
def test_a_node_sends_one_payload_over_its_link(form):
    report = traffic(form)
    assert report["replicas"] == 2
    assert report["dense"] / report["reported"] >= 100
    assert 1 <= report["counted"] / report["reported"] < 1.03


def test_told_to_stay_flat_each_worker_sends_its_own():
    report = traffic("optimizer", workers_per_replica=1)
    assert report["replicas"] == 4
    # A worker sends 6 rows. In each of two phases, a node's link carries 4.
    assert report["counted"] / report["reported"] == pytest.approx(8 / 6, rel=0.03)
