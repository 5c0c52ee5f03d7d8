"""The peers that the benchmarks mirror behave as real ones with the same data would."""

import torch

from harness.echo import EchoTransport
from harness.ranks import run_ranks
from tests.support.scripts import Script, flat, loss_of


def beside_real_and_mirrored_peers(rank, replicas):
    """For each: the weights, the bytes sent and the loss."""
    ends = []
    for group in None, EchoTransport(replicas):
        script = Script("optimizer", ratio=100, group=group).train(0, 80)
        loss = loss_of(script.model, 999, 999, 1000).item()
        ends.append((flat(script.model), script.exchange.stats().bytes_sent, loss))
    return ends


def test_one_peer_is_mirrored_exactly():
    real, mirrored = run_ranks(2, beside_real_and_mirrored_peers, 2)[0]
    torch.testing.assert_close(mirrored, real, rtol=0, atol=0)


def test_several_peers_send_as_much_and_train_as_well():
    (_, real_bytes, real_loss), (_, sent, loss) = run_ranks(4, beside_real_and_mirrored_peers, 4)[0]
    assert sent == real_bytes
    assert loss < 1.25 * real_loss
