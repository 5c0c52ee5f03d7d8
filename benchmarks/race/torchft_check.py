"""Our `diloco` against torchft's, from the same weights and on the same batches.

    pip install torchft==0.2.0 opentelemetry-exporter-otlp-proto-http==1.39.0
    python -m benchmarks.race.torchft_check

The model has two halves of one size, so that both libraries cut it into the same fragments.
"""

from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

import gsbp_ray
from benchmarks import saved
from harness.ranks import run_ranks

WIDTH, STEPS, PERIOD, SEEDS = 64, 205, 20, (1, 2, 3)
CASES: dict[str, dict[str, Any]] = {
    "plain": {"fragments": 1, "overlap": 0, "keep_local": 0.0},
    "streaming": {"fragments": 2, "overlap": 3, "keep_local": 0.5},
}


def make(seed: int) -> tuple[nn.Sequential, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2)))
    return model, torch.optim.AdamW(model.parameters(), 0.003)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, rank: int, seed: int) -> Tensor:
    """Returns how far each weight has moved."""
    start, (teacher, _) = parameters_to_vector(model.parameters()), make(-seed)
    generator = torch.Generator().manual_seed(100 * seed + rank)
    for _ in range(STEPS):
        inputs = torch.randn(32, WIDTH, generator=generator)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), teacher(inputs).detach()).backward()
        optimizer.step()
    return (parameters_to_vector(model.parameters()) - start).detach()


def with_torchft(rank: int, seed: int, lighthouse: str, options: dict[str, Any]) -> Tensor:
    model, inner = make(seed)
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=2,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(rank),
        hostname="localhost",
        init_sync=False,
    )
    fragments = list(model) if options["fragments"] == 2 else [model]
    outer = [torch.optim.SGD(f.parameters(), 0.7, 0.9, nesterov=True) for f in fragments]
    streaming = {
        "fragment_sync_delay": options["overlap"],
        "fragment_update_alpha": options["keep_local"],
    }
    with DiLoCo(manager, fragments, inner, outer, PERIOD, **streaming) as diloco:
        # Its exchanges land on the turn, where ours begin on it.
        diloco._local_step = -options["overlap"]
        return train(model, inner, rank, seed)


def compare(rank: int, seed: int, lighthouse: str, options: dict[str, Any]) -> float:
    model, inner = make(seed)
    optimizer = gsbp_ray.CompressedOptimizer(inner, model, "diloco", PERIOD - 0.5, **options)
    ours = train(model, optimizer, rank, seed)
    theirs = with_torchft(rank, seed, lighthouse, options)
    dist.barrier()  # each rank's manager serves the other to the end
    return float(torch.dist(ours, theirs) / theirs.norm())


def main() -> None:
    differences: dict[str, list[float]] = {name: [] for name in CASES}
    for name, options in CASES.items():
        for seed in SEEDS:
            lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=2)
            address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
            differences[name].append(max(run_ranks(2, compare, seed, address, options)))
            lighthouse.shutdown()
    saved.add("torchft", version("torchft"), differences)


if __name__ == "__main__":
    main()
