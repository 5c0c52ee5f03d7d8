"""A script's exit code, when it ends right after an exchange."""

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


def test_gloo_s_threads_do_not_abort_a_script_that_has_ended():
    environment = clean_environment(GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
