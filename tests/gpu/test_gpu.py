"""Needs a GPU, torch and Triton, and nothing else: written for unittest, which pytest runs too."""

import unittest

import torch
from gsbp_ray.compression.gsbp.codec import Codec

from gsbp_ray import NonFiniteError, Setup
from gsbp_ray.compression.gsbp.kernels import kernels_for, wire
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica import checksums, masters
from gsbp_ray.compression.rounds.round import Layout, Round
from gsbp_ray.compression.rounds.timing import Timings
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import METHODS, GsbpOptions
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.stream_link import StreamLink
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.ranks import run_ranks
from tests.support import kernel_checks
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp


def exchange_alone(rank, device="cuda:0"):
    """A lone rank would skip the exchange, so this drives gsbp's rounds by hand."""
    device = torch.device(device)
    model = mlp().to(device)
    inner = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    local = [parameter.detach().view(-1) for parameter in model.parameters()]
    shared = [tensor.clone() for tensor in local]
    setup = Setup(Channel(TorchTransport(), device), [t.shape for t in local], 100, seed=0)
    rule = UpdateRule.choose(1, inner, GsbpOptions())
    codec, link = (
        Codec(setup, GsbpOptions(), rule, Timings(device)),
        StreamLink(TorchTransport(), device),
    )
    codec.blocks_in = lambda plan, span: 60
    codec.configure(RoundPlan(100))
    for step in range(2, 102):
        inner.zero_grad()
        loss_of(model, rank, step).backward()
        with rule.local_step(inner, step):
            inner.step()
        if device.type == "cuda" and step > 4:
            torch.cuda.set_sync_debug_mode("error")  # any wait for the device now raises
        round_ = Round.blank(Layout(1, 60 * wire.record_size(rule.bits)), device, step)
        codec.encode(round_, shared, local, 0.05)
        round_.start(link, setup.channel, codec.reduce)
        codec.apply(round_, shared, local)
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    torch._foreach_copy_(local, shared)
    return float(loss_of(model, 999, 999, 1000).detach())


def train(rank, form, method, device="cuda:0", momentum=0.5, ratio=10, **settings):
    model = mlp(seed=rank).to(device)
    inner = torch.optim.SGD(model.parameters(), 0.001 if method == "signsgd" else 0.1, momentum)
    script = Script(form, model, method, ratio, inner, **settings).train(rank, 120)
    return script.weights().cpu(), script.test_loss()


def train_as_usual(rank, devices, dtype, **settings):
    """With the rule that a user gets, which shares momentum."""
    device = torch.device(devices[rank])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    script = Script("optimizer", mlp(seed=rank).to(device, dtype), **{"ratio": 100} | settings)
    assert script.method.rule.outer_momentum
    return script.train(rank, 120).weights().cpu(), script.test_loss()


def mask_and_resume(rank, device="cuda:0"):
    """Through a portable state, which passes between the ranks as plain messages."""

    def masked(script, first):
        for step in range(first, first + 10):
            script.train(rank, 1, step).model[2].weight.data[:, ::2] = 0
        return script

    script = masked(Script("optimizer", mlp().to(device), ratio=100), 0)
    resumed = Script("optimizer", mlp().to(device), ratio=100)
    resumed.optimizer.load_state_dict(script.optimizer.portable_state_dict(everywhere=True))
    ends = [masked(each, 10).weights().cpu() for each in (script, resumed)]
    return all_equal(ends), int((ends[0] == 0).sum())


def diverge(rank, device="cuda:0"):
    script = Script("optimizer", mlp().to(device)).train(rank, 3)
    try:
        script.train(rank, 2, loss=lambda *a: loss_of(*a) * (torch.nan if rank else 1))
    except NonFiniteError as error:
        return str(error), bool(script.method.state["shared_weights"].isfinite().all())
    return "no error", bool(flat(script.model).isfinite().all())


def check_usual_runs(devices, backend="gloo"):
    plans = {}, {"delay": 1}, {"every": 3, "delay": 2}, {"ratio": "auto"}
    for dtype, plan in [*((torch.float32, plan) for plan in plans), (torch.bfloat16, {})]:
        ranks = run_ranks(len(devices), train_as_usual, devices, dtype, backend=backend, **plan)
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
        kernel_checks.check_masters(masters.absorber, "cuda:0")
        kernel_checks.check_checksums(checksums.checksummer, "cuda:0")

    def test_one_nccl_rank_exchanges_without_waiting_for_the_device(self):
        assert run_ranks(1, exchange_alone, backend="nccl")[0] < 0.35

    @unittest.skipUnless(torch.cuda.device_count() > 1, "NCCL needs a GPU for each rank")
    def test_two_nccl_ranks_train(self):
        check_usual_runs(["cuda:0", "cuda:1"], "nccl")

    def test_two_gloo_ranks_share_the_card(self):
        cases = [("optimizer", method) for method in METHODS]
        for form, method in [*cases, ("hook", "topk"), ("hook", "dense"), ("hook", "fp16")]:
            with self.subTest(form=form, method=method):
                weights, losses = zip(*run_ranks(2, train, form, method), strict=True)
                assert all_equal(weights)
                assert losses[0] < 0.35

    def test_gloo_ranks_train_with_the_usual_rule(self):
        check_usual_runs(["cuda:0"] * 2)
        check_usual_runs(["cuda:0"] * 3)

    def test_gloo_ranks_keep_a_mask_and_resume(self):
        assert run_ranks(2, mask_and_resume) == [(True, 96 * 48)] * 2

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
        assert run_ranks(2, mask_and_resume, "cpu") == [(True, 96 * 48)] * 2
        check_usual_runs(["cpu"] * 2)
