"""fully_shard inside each of two nodes, and the exchange between them."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import gsbp_ray
from gsbp_ray import SetupError
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.ranks import run_ranks
from tests.support.marks import needs_fsdp
from tests.support.scripts import Script, all_equal, loss_of, mlp

STEPS = 80

pytestmark = needs_fsdp


def nodes_of_two():
    shape = dist.get_world_size() // 2, 2
    return init_device_mesh("cpu", shape, mesh_dim_names=("node", "shard"))


def script_on(mesh, is_hybrid=False, **options):
    """Without a mesh, each node's two ranks are one replica that holds the whole model."""
    model = mlp(width=129)  # so that shards differ in size
    if mesh:
        for part in model[2], model:
            fully_shard(part, mesh=mesh if is_hybrid else mesh["shard"])
    else:
        options["workers_per_replica"] = 2
    return Script("optimizer", model, inner=torch.optim.AdamW(model.parameters(), 0.003), **options)


def whole(script):
    parameters = script.inner.param_groups[0]["params"]
    return torch.cat([getattr(p, "full_tensor", p.detach)().detach().flatten() for p in parameters])


def save(script, path):
    with script.optimizer.global_weights():
        state = {"model": script.model, "optimizer": script.optimizer.distributed_state()}
        dcp.save(state, checkpoint_id=path)


def load(script, path):
    state = {"model": script.model, "optimizer": script.optimizer.distributed_state(path)}
    dcp.load(state, checkpoint_id=path)
    return script


def on_two_nodes(rank, folder):
    mesh, found = nodes_of_two(), {}
    for method in ("dense", "local-sgd", "gsbp"):
        for name, given in {"sharded": mesh, "whole": None}.items():
            ratio = {"dense": 1, "local-sgd": 4, "gsbp": 50}[method]
            script = script_on(given, method=method, ratio=ratio)
            script.train(rank, STEPS if method == "gsbp" else 10).optimizer.finish()
            found[method, name] = whole(script), script.test_loss(), script.optimizer.stats()

    for name, script in {
        "hybrid": script_on(mesh, is_hybrid=True, ratio=50),
        "state": script_on(None, share_state=True, ratio=50),
    }.items():
        with script.train(rank, STEPS).optimizer.shared_weights():
            shared = whole(script)
        script.optimizer.finish()
        found[name] = whole(script), script.test_loss(), script.optimizer.stats(), shared
    found["held"] = len(script.optimizer.state_dict()["gsbp"]["method"]["shared_weights"])

    calm, watched = (script_on(None, share_state=True, delay=1).train(rank, 6) for _ in range(2))
    watched.test_loss()
    save(watched, folder / "state")
    resumed = load(script_on(None, share_state=True, delay=1), folder / "state")
    found["resumed state"] = [whole(s.train(rank, 6, first=6)) for s in (calm, watched, resumed)]

    calm, watched = (script_on(mesh, delay=1).train(rank, 6) for _ in range(2))
    watched.test_loss()
    save(watched, folder)
    resumed = load(script_on(mesh, delay=1, group=mesh["node"].get_group()), folder)
    found["resumed"] = [whole(s.train(rank, 6, first=6)) for s in (calm, watched, resumed)]

    idle = load(script_on(mesh, delay=1), folder)
    with idle.optimizer.global_weights():
        found["saved"] = whole(idle)
    for _ in range(150):
        idle.optimizer.step()
    idle.optimizer.finish()
    found["heading"] = whole(idle)
    with pytest.raises(SetupError, match="use distributed_state"):
        idle.optimizer.portable_state_dict()
    with pytest.raises(SetupError, match="sharded like this one"):
        load(script_on(None), folder)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoint")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_ranks(4, on_two_nodes, folder)


@pytest.mark.parametrize("method", ["dense", "local-sgd"])
def test_a_method_that_draws_nothing_ends_as_without_shards(ranks, method):
    torch.testing.assert_close(ranks[0][method, "sharded"][0], ranks[0][method, "whole"][0])


def test_gsbp_learns_as_without_shards_for_the_same_bytes_of_a_node(ranks):
    weights, losses, stats = zip(*(found["gsbp", "sharded"] for found in ranks), strict=True)
    _, loss, of_a_node = ranks[0]["gsbp", "whole"]
    assert all_equal(weights)
    assert losses[0] == pytest.approx(loss, abs=0.03)
    assert loss < 0.3 * loss_of(mlp(), 999, 999, size=1000)
    assert stats[0].dense_bytes + stats[1].dense_bytes == of_a_node.dense_bytes
    assert all(each.replicas == 2 and each.compression_ratio >= 50 for each in stats)


def test_neither_an_evaluation_nor_a_distributed_checkpoint_changes_a_run(ranks):
    assert all(all_equal(found["resumed"]) for found in ranks)
    assert all(all_equal(found["resumed state"]) for found in ranks)


def test_hsdp_sends_no_gradient_between_the_nodes(ranks):
    assert torch.equal(ranks[0]["hybrid"][0], ranks[0]["gsbp", "sharded"][0])


def test_workers_that_share_the_state_each_hold_a_part_and_learn_as_before(ranks):
    weights, losses, stats, shared = zip(*(found["state"] for found in ranks), strict=True)
    _, loss, of_a_node = ranks[0]["gsbp", "whole"]
    assert all_equal(weights)
    assert all_equal(shared)
    assert losses[0] == pytest.approx(loss, abs=0.03)
    assert stats[0].dense_bytes + stats[1].dense_bytes == of_a_node.dense_bytes
    assert ranks[0]["held"] + ranks[1]["held"] == len(weights[0])


def on_other_nodes(rank, folder):
    script = load(script_on(nodes_of_two(), delay=1), folder)
    first = whole(script)
    script.train(rank, 2)
    return first


def test_the_checkpoint_resumes_on_fewer_nodes_with_nothing_unsent_lost(ranks, folder):
    unsent = torch.dist(ranks[0]["saved"], ranks[0]["heading"])
    assert torch.dist(run_ranks(2, on_other_nodes, folder)[0], ranks[0]["heading"]) < 0.05 * unsent


def refusals(rank):
    class OnTwoNodes(TorchTransport):
        node = property(lambda self: str(self.rank // 2))

    def refused(model, words, **options):
        with pytest.raises(SetupError, match=f"{words}.*fully_shard over the ranks of one node"):
            gsbp_ray.CompressedOptimizer(torch.optim.AdamW(model.parameters()), model, **options)

    def sharded(mesh, part=slice(None)):
        model = mlp()
        for layer in list(model)[part]:
            fully_shard(layer, mesh=mesh)
        return model

    mesh = nodes_of_two()
    refused(sharded(mesh["shard"], slice(1)), "not all on one mesh")
    refused(sharded(init_device_mesh("cpu", (4,))), "sharded across nodes", group=OnTwoNodes())
    refused(
        parallelize_module(mlp(), mesh["shard"], {"0": ColwiseParallel()}), "tensor parallelism"
    )
    fsdp1 = dist.fsdp.FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))
    refused(fsdp1, r"\(FSDP1\)")


def test_other_sharding_is_refused_with_what_to_use():
    run_ranks(4, refusals)
