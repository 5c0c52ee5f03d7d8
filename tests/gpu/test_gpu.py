"""Needs a GPU, torch and Triton, and nothing else: written for unittest, which pytest runs too."""

import unittest

import torch

from gsbp_ray import NonFiniteError, Setup
from gsbp_ray.collective.channel import Channel
from gsbp_ray.collective.transport import Transport
from gsbp_ray.compression.block_exchange import BlockExchange
from gsbp_ray.compression.kernels import kernels_for
from gsbp_ray.compression.roll_call import RollCall
from gsbp_ray.spec.methods import METHODS, GsbpOptions
from harness.ranks import run_ranks
from tests.support import kernel_checks
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp


def exchange_alone(rank, device="cuda:0"):
    """A lone rank would skip the exchange, so this drives it by hand."""
    device = torch.device(device)
    model = mlp().to(device)
    inner = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    local = [parameter.detach().view(-1) for parameter in model.parameters()]
    shared = [tensor.clone() for tensor in local]
    setup = Setup(Channel(Transport(), device), [t.shape for t in local], 100, seed=0)
    exchange = BlockExchange(setup, GsbpOptions())
    exchange.configure(kernel_checks.RULES["stride"], share=30)
    roll_call = RollCall(setup.channel)
    for step in range(100):
        inner.zero_grad()
        loss_of(model, rank, step).backward()
        inner.step()
        if device.type == "cuda" and step > 2:
            torch.cuda.set_sync_debug_mode("error")  # any wait for the device now raises
        message = exchange.encode(shared, local, step, 0.05)
        exchange.communicate(message, roll_call)
        exchange.land(message, shared, local)
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    roll_call.decline_payload(exchange.row_bytes, 100)
    torch._foreach_copy_(local, shared)
    return float(loss_of(model, 999, 999, 1000).detach())


def train(rank, form, method, device="cuda:0", momentum=0.5, ratio=10, **settings):
    model = mlp(seed=rank).to(device)
    inner = torch.optim.SGD(model.parameters(), 0.001 if method == "signsgd" else 0.1, momentum)
    script = Script(form, model, method, ratio, inner, **settings).train(rank, 120)
    return script.weights().cpu(), script.test_loss()


def diverge(rank, device="cuda:0"):
    script = Script("optimizer", mlp().to(device)).train(rank, 3)
    try:
        script.train(rank, 2, loss=lambda *a: loss_of(*a) * (torch.nan if rank else 1))
    except NonFiniteError as error:
        return str(error), bool(script.method.state["global_weights"].isfinite().all())
    return "no error", bool(flat(script.model).isfinite().all())


def check_overlap(device):
    for settings in ({"ratio": 100, "delay": 1}, {"ratio": "auto"}):
        ranks = run_ranks(2, train, "optimizer", "gsbp", device, momentum=0.8, **settings)
        assert all_equal([weights for weights, _ in ranks])
        assert ranks[0][1] < 0.7  # from 1.39


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class OnGpu(unittest.TestCase):
    def test_kernels_agree_with_the_oracle(self):
        kernels = kernels_for(torch.device("cuda"))
        for replicas, rule in enumerate(kernel_checks.RULES.values(), start=1):
            kernel_checks.check_codec(kernels, "cuda:0", rule, replicas=replicas, seed=replicas)
        kernel_checks.check_non_finite(kernels, "cuda:0")
        kernel_checks.check_sampler(kernels, "cuda:0")

    def test_one_nccl_rank_exchanges_without_waiting_for_the_device(self):
        assert run_ranks(1, exchange_alone, backend="nccl")[0] < 0.35

    def test_one_nccl_rank_trains(self):
        for form in ("optimizer", "hook"):
            assert run_ranks(1, train, form, "gsbp", backend="nccl")[0][1] < 0.35

    def test_two_gloo_ranks_share_the_card(self):
        cases = [("optimizer", method) for method in METHODS]
        for form, method in [*cases, ("hook", "gsbp"), ("hook", "dense"), ("hook", "fp16")]:
            with self.subTest(form=form, method=method):
                weights, losses = zip(*run_ranks(2, train, form, method), strict=True)
                assert all_equal(weights)
                assert losses[0] < 0.35

    def test_two_gloo_ranks_exchange_on_a_stream_of_their_own(self):
        check_overlap("cuda:0")

    def test_nan_is_reported_a_step_later(self):
        for message, finite in run_ranks(2, diverge):
            assert "rank 1 hold inf or NaN at step 4" in message
            assert finite


class OnCpu(unittest.TestCase):
    """Keeps the scripts above working between runs on a GPU."""

    def test_the_scripts(self):
        assert run_ranks(1, exchange_alone, "cpu")[0] < 0.35
        assert run_ranks(2, train, "optimizer", "gsbp", "cpu")[0][1] < 0.35
        assert "at step 4" in run_ranks(2, diverge, "cpu")[0][0]
        check_overlap("cpu")
