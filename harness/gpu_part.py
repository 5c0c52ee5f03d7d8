"""The process of one part of `harness.gpu`.

python -m harness.gpu_part MODULE FILE_FOR_A_FAILURE ARGUMENT...
"""

import sys
from importlib import import_module
from multiprocessing import forkserver
from pathlib import Path

# Fewer than `harness.ranks` has, whose Numba kernels would be compiled for nothing.
_PRELOADED = "harness.one_thread", "torch._dynamo", "gsbp_ray.compression.frontends.optimizer"


def _main(module, failure_file, *arguments):
    # First, so that the ranks' server and this process import torch side by side.
    forkserver.set_forkserver_preload([*_PRELOADED, module, "harness.frozen_heap"])
    forkserver.ensure_running()
    try:
        import_module(module).main(*arguments)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        Path(failure_file).write_text(first_line[:200] or type(error).__name__)
        raise


if __name__ == "__main__":
    _main(*sys.argv[1:])
