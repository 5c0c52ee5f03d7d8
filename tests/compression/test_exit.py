"""How a script's interpreter ends."""

import socket
import subprocess
import sys

from harness.service import clean_environment

# It keeps the interpreter's lock from gloo's thread, as a busy machine does now and then.
SCRIPT = """
import atexit, ctypes, sys, torch, torch.distributed as dist
atexit._run_exitfuncs()  # so that only the transport's are left to let go of the lock
from gsbp_ray.transport.torch_transport import TorchTransport

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
transport, sleep_with_lock = TorchTransport(), ctypes.PyDLL(None).usleep

@atexit.register
def exchange():
    sys.setswitchinterval(0.6)
    transport.start_all_reduce(torch.ones(10**7), "sum")
    sleep_with_lock(500_000)
"""

# Python clears the modules that are still held, and the latest first.
OUTLIVES_MODULES = """
import sys, torch, torch.distributed as dist, gsbp_ray

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(256, 256)
optimizer = gsbp_ray.CompressedOptimizer(torch.optim.AdamW(model.parameters()), model)
torch.kept, sys.kept = optimizer, [*sys.modules.values()]
"""


def run(script):
    environment = clean_environment(GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stderr.decode()


def test_gloo_s_threads_do_not_abort_a_script_that_has_ended():
    run(SCRIPT)


def test_an_optimizer_that_outlives_our_modules_ends_quietly():
    assert "Exception ignored" not in run(OUTLIVES_MODULES)
