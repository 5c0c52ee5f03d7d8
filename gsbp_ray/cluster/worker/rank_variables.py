"""The variables by which torchrun tells a process its place, for a Ray Train worker."""

import os
import socket

import ray.train


def rank_variables() -> dict[str, str]:
    context = ray.train.get_context()
    size, local_size = context.get_world_size(), context.get_local_world_size()
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), context.get_world_rank()),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        "LOCAL_RANK": context.get_local_rank(),
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": context.get_node_rank(),
        "GROUP_WORLD_SIZE": -(-size // local_size),
        "ROLE_NAME": "default",
    }
    return {name: str(value) for name, value in variables.items()}


def listen_on_this_node() -> socket.socket:
    address = ray.util.get_node_ip_address()
    return socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0])


def free_address() -> tuple[str, int]:
    with listen_on_this_node() as listener:
        return listener.getsockname()[:2]


def set_master_variables(address: str, port: int) -> None:
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
