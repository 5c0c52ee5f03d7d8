"""What real scripts' models look like."""

import copy
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
from torch import nn

from gsbp_ray import SetupError
from gsbp_ray.compression.frontends.ddp_hook import DDP_SYNCS_BUFFERS
from harness.ranks import outcomes, run_ranks
from tests.compression.test_script_loops import every_path
from tests.support.scripts import CLASSES, FORMS, INPUTS, Script, all_equal, batch, flat, mlp


class Patchwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.frozen = nn.Linear(INPUTS, INPUTS).requires_grad_(False)
        self.first, self.tied = nn.Linear(INPUTS, INPUTS), nn.Linear(INPUTS, INPUTS)
        self.tied.weight = self.first.weight
        self.unused = nn.Linear(INPUTS, INPUTS)
        self.rare = nn.Linear(INPUTS, CLASSES)

    def forward(self, inputs, uses_rare):
        inputs = inputs + 0.1 * self.tied(self.first(self.frozen(inputs)))
        return self.body(inputs) + self.rare(inputs) if uses_rare else self.body(inputs)


def patchwork_loss(model, rank, step):
    inputs, labels = batch(rank, step)
    return nn.functional.cross_entropy(model(inputs, rank == 1 and step % 3 == 0), labels)


def train_patchwork(rank, form, method):
    model = Patchwork()
    inner = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    script = Script(form, model, method, 20, inner, {"find_unused_parameters": True})
    before = {name: flat(module) for name, module in model.named_children()}
    weights = script.train(rank, 30, loss=patchwork_loss).weights()
    with nullcontext() if form == "ddp" else script.exchange.global_weights():
        moved = {n for n, module in model.named_children() if not flat(module).equal(before[n])}
    assert model.tied.weight is model.first.weight
    return weights, moved


@every_path
def test_frozen_unused_tied_and_one_sided_parameters(form, method):
    (first, moved), (second, _) = run_ranks(2, train_patchwork, form, method)
    assert torch.equal(first, second)
    assert moved == {"body", "first", "tied", "rare"}


@pytest.mark.parametrize("form", FORMS)
def test_dense_treats_them_as_stock_ddp_does(form):
    ours, stock = (run_ranks(2, train_patchwork, f, "dense")[0][0] for f in (form, "ddp"))
    assert torch.equal(ours, stock)


def one_use(rank, form):
    """A parameter is used once, and then not while its residual drains."""
    model = Patchwork()
    inner = torch.optim.SGD(model.parameters(), lr=1.0)
    script = Script(form, model, "randomk", 2, inner, {"find_unused_parameters": True})
    start = flat(model.rare)
    for step in range(40):
        inner.zero_grad()
        weight = float(step == 0)
        (weight * script.module(torch.ones(1, INPUTS), step in (0, 39)).sum()).backward()
        script.optimizer.step()
    return (start - flat(model.rare))[-CLASSES:]


@pytest.mark.parametrize("form", FORMS)
def test_what_arrives_for_an_idle_parameter_is_not_lost(form):
    assert run_ranks(2, one_use, form)[0].tolist() == pytest.approx([1] * CLASSES)


def sparse(rank, form, method, optimizer):
    torch.manual_seed(0)
    model = nn.Embedding(100, 64, sparse=True)
    script = Script(form, model, method, 15, optimizer(model.parameters(), lr=0.1))
    start = flat(model)
    script.train(rank, 60, loss=lambda m, rank, _: m(torch.tensor([rank, 7])).square().sum())
    return script.weights().view(100, 64).norm(dim=1) / start.view(100, 64).norm(dim=1)


@pytest.mark.parametrize(
    ("method", "optimizer"), [("gsbp", torch.optim.SparseAdam), ("topk", torch.optim.SGD)]
)
def test_sparse_embeddings_train_only_their_rows(method, optimizer):
    first, second = run_ranks(2, sparse, "optimizer", method, optimizer)
    assert torch.equal(first, second)
    assert (first != 1).nonzero().flatten().tolist() == [0, 1, 7]
    assert first[[0, 1, 7]].max() < 0.5


@pytest.mark.parametrize(
    ("form", "optimizer", "cause"),
    [
        ("hook", torch.optim.SGD, "sparse=False"),
        ("optimizer", torch.optim.SparseAdam, "SparseAdam"),
    ],
)
def test_sparse_embeddings_are_refused_where_they_cannot_work(form, optimizer, cause):
    for error in outcomes(2, sparse, form, "topk", optimizer):
        assert isinstance(error, SetupError)
        assert cause in str(error)


def convolutional():
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(2, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 24, 3, padding=1)]
    return nn.Sequential(nn.Unflatten(1, (2, 4, 4)), *convolutions, nn.Flatten(), nn.Linear(384, 4))


def train_channels_last(rank, form, method, steps):
    seen = []
    for layout in (torch.channels_last, torch.contiguous_format):
        script = Script(form, convolutional().to(memory_format=layout), method).train(rank, steps)
        assert script.model[3].weight.is_contiguous(memory_format=layout)
        seen.append((script.weights(), script.test_loss()))
    return seen


@pytest.mark.parametrize("form", FORMS)
def test_channels_last(form):
    # Top-k does not care about the order of values, so the layouts must agree.
    (last, _), (plain, _) = run_ranks(2, train_channels_last, form, "topk", 3)[0]
    torch.testing.assert_close(last, plain)
    first, second = (seen[0] for seen in run_ranks(2, train_channels_last, form, None, 40))
    assert torch.equal(first[0], second[0])
    assert first[1] < 0.5


def train_halves(rank, form, method, dtype):
    def script():
        return Script(form, mlp().to(dtype), method)

    first = script().train(rank, 30)
    resumed = script().load(copy.deepcopy(first.state())).train(rank, 30, first=30)
    first.train(rank, 30, first=30)
    assert {parameter.dtype for parameter in first.model.parameters()} == {dtype}
    assert first.test_loss() < 0.4
    return first.weights(), resumed.weights()


@every_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_parameters_learn_and_resume(form, method, dtype):
    assert all_equal([w for pair in run_ranks(2, train_halves, form, method, dtype) for w in pair])


def tiny(rank, form, method):
    torch.manual_seed(0)
    script = Script(form, nn.Linear(3, 1, bias=False), method, 100)
    script.train(rank, 5, loss=lambda model, *_: model(torch.ones(3)).square().sum())
    return script.weights(), script.warnings


def test_gsbp_refuses_a_model_smaller_than_a_block():
    for error in outcomes(2, tiny, "optimizer", "gsbp"):
        assert isinstance(error, SetupError)
        assert "method='dense'" in str(error)


@pytest.mark.parametrize("form", FORMS)
def test_a_model_smaller_than_a_block(form):
    for method in ("topk", "powersgd", "randomk", "gsbp-plain", "qsgd", "signsgd"):
        (first, said), (second, _) = run_ranks(2, tiny, form, method)
        assert torch.equal(first, second)
        assert "cannot reach a ratio of 100" in said[0]


def move_storage(rank, moves):
    script = Script("optimizer").train(rank, 3)
    if moves:
        for parameter in script.model.parameters():
            parameter.data = parameter.data.clone()
    return script.train(rank, 3, first=3).weights()


def test_parameters_may_move_in_memory():
    assert all_equal([run_ranks(2, move_storage, moves)[0] for moves in (False, True)])


def export(rank, path):
    script = Script("optimizer").train(rank, 3)
    with script.exchange.global_weights():
        if rank == 0:
            safetensors.torch.save_model(script.model, str(path))
        return flat(script.model)


def test_the_model_stays_an_ordinary_model(tmp_path):
    expected, model = run_ranks(2, export, tmp_path / "model")[0], mlp()
    safetensors.torch.load_model(model, tmp_path / "model")
    assert torch.equal(flat(model), expected)


def unsupported(rank, change):
    model = convolutional()
    if change == "double":
        model.double()
    if change == "aliased":
        model[3].bias.data = model[1].bias.data
    script = Script("optimizer", model)
    if change == "converted":
        model.to(memory_format=torch.channels_last)
    script.train(rank, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("double", "1.weight is torch.float64"),
        ("aliased", "two parameters on the same memory"),
        ("converted", "Convert or move the model first"),
    ],
)
def test_what_would_go_wrong_silently_is_refused(change, cause):
    for error in outcomes(2, unsupported, change):
        assert isinstance(error, SetupError)
        assert cause in str(error)


def with_batch_norm(rank, syncs):
    model = nn.Sequential(nn.BatchNorm1d(INPUTS), mlp())
    script = Script("hook", model, ratio=100, ddp={DDP_SYNCS_BUFFERS: syncs}).train(rank, 20)
    return script.warnings, script.exchange.stats().compression_ratio


def test_the_hook_reports_ddps_buffer_broadcast():
    said, ratio = run_ranks(2, with_batch_norm, True)[0]
    assert "DDP broadcasts 264 bytes of buffers" in said[0]
    assert ratio < 90
    said, ratio = run_ranks(2, with_batch_norm, False)[0]
    assert not said
    assert ratio >= 100
