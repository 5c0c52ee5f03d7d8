"""Peers that mirror one process, so that it does all of a replica's work without a network."""

from functools import cache

from gsbp_ray.transport.base import Arrival
from gsbp_ray.transport.lone_transport import LoneTransport
from gsbp_ray.transport.stream_link import StreamLink


class EchoTransport(LoneTransport):
    """Rank 0 of so many replicas, all of which make each call with this rank's tensors."""

    def __init__(self, world_size):
        self.world_size = world_size

    def start_all_reduce(self, tensor, reduction):
        if reduction == "sum":
            tensor.mul_(self.world_size)
        return super().start_all_reduce(tensor, reduction)

    def start_all_to_all(self, received, sent):
        return self.start_all_gather(received, sent[0])

    def open_round_link(self, device, limits=None):
        return _EchoLink(self, device)

    def _refuse(self, *_):
        raise NotImplementedError("mirrored peers cannot differ from this rank in what they do")

    start_uneven_all_to_all = split = join_replicas = _refuse


class _EchoLink(StreamLink):
    def start(self, sent, reduce, at_once):
        wait = super().start(sent, reduce, at_once)

        @cache
        def arrival():
            received, reduced = wait()
            if reduced is not None:
                # Each peer owns other blocks. But for its rounding, their mean is what was sent.
                reduced[1:] = sent[1:, -reduced.shape[1] :]
            return Arrival(received, reduced)

        return arrival
