"""Runs a function on the workers of Ray's own TorchTrainer, as `run_ranks` does on processes."""

import pickle
import secrets
import sys
from pathlib import Path

from harness.service import wait_until


def run_module(ray, module, *arguments):
    """As a job of the cluster that `ray`, a `RayJobs`, reaches. Returns its log."""
    name = secrets.token_hex(4)
    assert ray.start(name, module, *map(str, arguments)) is None
    job = wait_until(lambda: ray.ended(name), 3600)
    assert job["status"] == "SUCCEEDED", ray.log(name)
    return ray.log(name)


def run_workers(ray, folder, workers, function, *arguments, cpus=0.5):
    """Each worker's result of `function(rank, *arguments)`. `folder` must be new."""
    folder.mkdir()
    (folder / "call").write_bytes(pickle.dumps((function, arguments)))
    run_module(ray, __name__, folder, workers, cpus)
    return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(workers)]


def _main(folder, workers, cpus):
    import ray.train
    from ray.train.torch import TorchTrainer

    def work():
        function, arguments = pickle.loads((folder / "call").read_bytes())
        rank = ray.train.get_context().get_world_rank()
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function(rank, *arguments)))

    scaling = ray.train.ScalingConfig(num_workers=workers, resources_per_worker={"CPU": cpus})
    settings = ray.train.RunConfig(storage_path=str(folder))
    TorchTrainer(work, scaling_config=scaling, run_config=settings).fit()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
