"""Users' training scripts, whose states were saved halfway. The stored results depend on them.

They give the same bits on any processor: no gradient goes through a sum, and each product that a
kernel might fuse with an addition is exact, since one factor is a power of two or both are short.
"""

import dataclasses
import hashlib
import inspect
import io
import warnings
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gsbp_ray

# The releases themselves run these scripts too, to write the fixtures.
HOOK_REFUSES_GSBP = hasattr(gsbp_ray.CompressedOptimizer, "join_hook")
RATE = 2**-5
SAVED_AGAIN_AFTER, LAST_STEP = 11, 20
# The released restraint multiplies the rate by these, by the number of replicas.
STRIDES = {5: 23 / 24, 7: 7 / 8, 10: 3 / 4}


class TakeTurns(gsbp_ray.GradientMethod):
    """A user's own method, which uses all that docs/methods.md offers one."""

    def __init__(self, setup, gain=1.0):
        super().__init__(setup)
        assert sum(setup.sizes) == sum(shape.numel() for shape in setup.shapes) == setup.size
        self.stride, self.gain = int(setup.dense_bytes / setup.budget + setup.ratio), gain
        self.bytes_per_step = setup.dense_bytes / self.stride
        self.state["residual"] = setup.zeros()

    def average(self, gradient):
        channel, residual = self.channel, self.state["residual"].add_(gradient)
        shared = torch.randint(4, (1,), generator=self.generator(shared=True))
        own = torch.randint(4, (1,), generator=self.generator(shared=False))
        rows = own.to(self.setup.device).repeat(channel.world_size, 1)
        heard = channel.all_gather(channel.all_to_all(rows)[channel.rank - 1].clone())
        turn = slice(int(self.steps + shared + heard.sum()) % self.stride, None, self.stride)
        total = channel.all_reduce(residual[turn].clone())
        residual[turn] = 0
        gradient.zero_()[turn] = total * self.gain / channel.world_size
        return gradient


@dataclass(frozen=True)
class Case:
    method: str | type = "gsbp"
    ratio: float | None = 25
    options: dict = field(default_factory=dict)
    workers: int = 3
    hook: bool = False
    adamw: bool = False
    betas: tuple[float, float] = (0.5, 0.5)
    momentum: float = 0.875
    dtype: torch.dtype = torch.float32
    saved_after: int = 6
    # From just before the save, the rate is far below its peak, or the bias gets no gradient.
    rate_drops: bool = False
    bias_idles: bool = False

    def rate_at(self, step):
        """A power of two once the restraint has shortened it."""
        replicas = self.workers // self.options.get("workers_per_replica", 1)
        restrained = not self.hook and self.options.get("restraint", True)
        rate = RATE / STRIDES.get(replicas, 1) if restrained else RATE
        return rate / 128 if self.rate_drops and step >= self.saved_after - 1 else rate


_IN_BOTH_FORMS = {
    "gsbp": Case(),
    "gsbp-with-options": Case(options={"temperature": 0, "prior": False, "seed": 5}),
    "gsbp-7": Case(workers=7),
    **{name: Case(name, None) for name in ("dense", "fp16", "bf16", "signsgd")},
    **{name: Case(name, 5) for name in ("gsbp-plain", "topk", "randomk", "qsgd", "powersgd")},
    "own-method": Case(TakeTurns, 5, {"gain": 0.5}),
}
CASES = {
    **{f"optimizer-{name}": case for name, case in _IN_BOTH_FORMS.items()},
    **{f"hook-{name}": dataclasses.replace(c, hook=True) for name, c in _IN_BOTH_FORMS.items()},
    "optimizer-dgc": Case("dgc", 5),
    "hook-dgc": Case("dgc", 5, {"momentum": 0.875}, hook=True, momentum=0),
    "optimizer-local-sgd": Case("local-sgd", 4),
    "optimizer-local-sgd-sending-bf16": Case("local-sgd", 8, {"precision": "bf16"}),
    "optimizer-topk-unused-parameter": Case("topk", 5, bias_idles=True),
    "optimizer-gsbp-adamw": Case(adamw=True),
    "optimizer-gsbp-bf16-parameters": Case(dtype=torch.bfloat16),
    "optimizer-gsbp-after-the-peak-rate": Case(rate_drops=True),
    "optimizer-gsbp-before-the-first-step": Case(saved_after=0),
    "optimizer-gsbp-restraint-true": Case(options={"restraint": True}),
    "optimizer-gsbp-restraint-false": Case(options={"restraint": False}),
    "optimizer-gsbp-7-adamw": Case(workers=7, adamw=True),
    "optimizer-gsbp-7-bf16-parameters": Case(workers=7, dtype=torch.bfloat16),
    "optimizer-gsbp-7-restraint-true": Case(workers=7, options={"restraint": True}),
    "optimizer-gsbp-7-restraint-false": Case(workers=7, options={"restraint": False}),
    "optimizer-gsbp-10": Case(workers=10),
    "optimizer-gsbp-10-in-pairs": Case(workers=10, options={"workers_per_replica": 2}),
}

_USUAL_ADAMW = {"adamw": True, "betas": (0.9, 0.99)}
_DECISIONS = [
    {"step": 1, "ratio": 25, "delay": 0},
    {"step": 4, "ratio": 10, "delay": 1},
    {"step": 12, "ratio": 20, "delay": 2},
]
# `CASES` are those of fbc7a37. Not all of these give the same bits on any processor.
E02DD01_CASES = {
    **{f"optimizer-gsbp-{n}": Case(ratio=100, workers=n) for n in (2, 3)},
    **{f"optimizer-gsbp-{n}-adamw": Case(workers=n, **_USUAL_ADAMW) for n in (2, 5)},
    **{
        f"optimizer-gsbp-{n}-delay-{delay}": Case(options={"delay": delay}, workers=n)
        for n in (2, 3)
        for delay in (1, 2)
    },
    "optimizer-gsbp-2-adamw-delay-1": Case(options={"delay": 1}, workers=2, **_USUAL_ADAMW),
    "optimizer-gsbp-auto-replayed": Case(ratio="auto", options={"decisions": _DECISIONS}),
    "optimizer-gsbp-without-shared-momentum": Case(options={"shared_momentum": False}),
    "optimizer-gsbp-bf16-parameters": Case(dtype=torch.bfloat16),
    **{f"hook-gsbp-{n}": Case(workers=n, hook=True) for n in (2, 3)},
    **{
        f"optimizer-{name}": Case(name, 5, workers=2)
        for name in ("powersgd", "topk", "dgc", "randomk", "gsbp-plain")
    },
    "optimizer-local-sgd": Case("local-sgd", 4, workers=2),
    "optimizer-diloco": Case("diloco", 4, workers=2),
    "optimizer-diloco-in-flight": Case(
        "diloco", 6, {"fragments": 2, "overlap": 2}, workers=2, saved_after=9
    ),
    "optimizer-sparseloco": Case("sparseloco", 25, {"period": 4}, workers=2),
    "optimizer-own-method": Case(TakeTurns, 5, {"gain": 0.5}, workers=2),
}
# The case whose `portable_state_dict()` is stored too.
PORTABLE_CASE = "optimizer-gsbp-3"


def cases_by_workers(cases=CASES):
    sizes = sorted({case.workers for case in cases.values()})
    return {n: [name for name, case in cases.items() if case.workers == n] for n in sizes}


class NoisyBowl(nn.Module):
    """Each weight is pulled towards zero, some harder than others, through each rank's noise."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = nn.Parameter(torch.randint(-64, 65, (24, 56), generator=generator) / 32)
        self.bias = nn.Parameter(torch.randint(-64, 65, (100,), generator=generator) / 32)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, rank, with_bias):
        self.calls += 1
        generator = torch.Generator().manual_seed(100 * int(self.calls) + rank)
        loss = 0
        for weight in (self.weight, self.bias) if with_bias else (self.weight,):
            noise = torch.randint(-16, 17, weight.shape, generator=generator)
            steepness = 1 + torch.arange(weight.numel()).view(weight.shape) // 100 % 4
            slope = ((weight.detach().float() * 32).round() + noise) * steepness / 128
            loss = loss + (weight.float() * slope).sum()
        return loss


class Script:
    def __init__(self, case, rank):
        self.case, self.rank = case, rank
        self.model = self.module = NoisyBowl().to(case.dtype)
        parameters, rate = self.model.parameters(), case.rate_at(0)
        if case.adamw:
            # Fused, since the other kind takes its square root from MKL, which varies by processor.
            inner = torch.optim.AdamW(parameters, rate, case.betas, weight_decay=0, fused=True)
        else:
            inner = torch.optim.SGD(parameters, rate, momentum=case.momentum)
        arguments, options = (case.method, case.ratio), case.options
        if case.hook and case.method == "gsbp" and HOOK_REFUSES_GSBP:
            arguments = "topk", case.ratio  # as the changelog says
            options = {name: value for name, value in options.items() if name == "seed"}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*cannot reach a ratio")
            if case.hook:
                self.module = DistributedDataParallel(self.model)
                self.module.broadcast_buffers = False  # a name that every torch has
                self.optimizer = inner
                self.exchange = gsbp_ray.register_ddp_hook(self.module, *arguments, **options)
            else:
                self.optimizer = self.exchange = gsbp_ray.CompressedOptimizer(
                    inner, self.model, *arguments, **options
                )

    def train_to(self, last_step):
        case = self.case
        for step in range(int(self.model.calls), last_step):
            self.optimizer.param_groups[0]["lr"] = case.rate_at(step)
            self.optimizer.zero_grad()
            idle = case.bias_idles and abs(step - case.saved_after) <= 2
            self.module(self.rank, not idle).backward()
            self.optimizer.step()
        return self

    def save(self):
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        if self.case.hook:
            state["hook"] = self.exchange.state_dict()
        torch.save(state, content := io.BytesIO())
        return content.getvalue()

    def load(self, content):
        state = torch.load(io.BytesIO(content), weights_only=True)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.case.hook:
            self.exchange.load_state_dict(state["hook"])
        return self

    def totals(self):
        return dataclasses.asdict(self.exchange.stats())

    def ending(self):
        local = self.train_to(LAST_STEP)._weights()
        with self.exchange.global_weights():
            return {"local": local, "global": self._weights()}

    def local_weights(self):
        return torch.cat([p.detach().float().flatten() for p in self.model.parameters()])

    def global_weights(self):
        """The exact mean, which was the only one until there was a choice."""
        show = self.exchange.global_weights
        with show(exact=True) if "exact" in inspect.signature(show).parameters else show():
            return self.local_weights()

    def _weights(self):
        """A checksum, or the values where they can only be compared within a tolerance."""
        values = self.local_weights()
        return values.tolist() if self.case.method == "powersgd" else checksum(values.numpy())


class SplitBowl(nn.Module):
    """A bowl whose bottom differs by rank, with bf16 weights, and zeros that get no gradient."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.mask = torch.arange(100) % 3 > 0
        self.masked = nn.Parameter(torch.randn(40, 100, generator=generator) * self.mask)
        self.rounded = nn.Parameter(torch.randn(50, 130, generator=generator).bfloat16())

    def forward(self, rank):
        generator, loss = torch.Generator().manual_seed(rank), 0
        for weight in self.masked * self.mask, self.rounded.float():
            loss += (weight - torch.randn(weight.shape, generator=generator)).square().sum() / 2
        return loss


class SplitScript:
    """Its ranks or sites have different data."""

    def __init__(self, **settings):
        self.model = SplitBowl()
        inner = torch.optim.AdamW(self.model.parameters(), 0.02, weight_decay=0)
        self.optimizer = gsbp_ray.CompressedOptimizer(
            inner, self.model, ratio=50, every=2, delay=3, **settings
        )

    def train(self, rank, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(rank).backward()
            self.optimizer.step()
        return self

    def weights(self):
        return {name: p.detach().clone() for name, p in self.model.named_parameters()}

    def loss(self):
        """Over both ranks' data."""
        with torch.no_grad():
            return float(self.model(0) + self.model(1))


def checksum(content):
    return hashlib.sha256(content).hexdigest()[:16]
