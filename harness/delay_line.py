"""A link with latency, for kernels without netem: two TUN devices, and threads between them."""

import fcntl
import os
import select
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

# Jumbo frames, since each packet costs the threads time that the workers' cores must give.
MTU = 9000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def open_tun(name: str) -> int:
    """Makes the device in the calling thread's network namespace. It lasts until it is closed."""
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    return device


@contextmanager
def delay_line(first: int, second: int, one_way_s: float) -> Iterator[None]:
    ended = threading.Event()

    def carry(source: int, target: int) -> None:
        packets: deque[tuple[float, bytes]] = deque()
        while not ended.is_set():
            patience_s = max(packets[0][0] - time.monotonic(), 0) if packets else 0.1
            if select.select([source], [], [], patience_s)[0]:
                packets.append((time.monotonic() + one_way_s, os.read(source, MTU)))
            while packets and packets[0][0] <= time.monotonic():
                os.write(target, packets.popleft()[1])

    threads = [
        threading.Thread(target=carry, args=way) for way in ((first, second), (second, first))
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        for thread in threads:
            thread.join()
