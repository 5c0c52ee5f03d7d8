"""A replica's own weights, kept while its model may hold others that stand in for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.replica.checksums import weight_checksums


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """On the host, unless a GPU has room for them, and as much again for an evaluation."""
    device = tensors[0].device
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if torch.cuda.mem_get_info(device)[0] + cached < 2 * sum(t.nbytes for t in tensors):
            device = torch.device("cpu")
    return [tensor.to(device, copy=True) for tensor in tensors]


class StandIns:
    """Scripts put weights aside and back, and what they were given is often not the replica's own.

    Until the next step, a tensor that holds any such stand-in gets its own values back.
    """

    def __init__(self, own: list[Tensor], edited: list[bool], checksums: Tensor) -> None:
        """The `checksums` are those of its `own` weights."""
        self.own, self.edited, self._checksums = own, edited, [checksums]

    def add(self, checksums: Tensor) -> None:
        if not any(torch.equal(checksums, known) for known in self._checksums):
            self._checksums.append(checksums)

    def take_back(self, views: Sequence[Tensor]) -> list[bool]:
        """Returns which tensors hold something else, which the script has put there."""
        found = torch.stack(self._checksums) == weight_checksums(views)
        is_own, is_known = found[0].tolist(), found.any(0).tolist()
        for index, view in enumerate(views):
            if is_known[index] and not is_own[index]:
                view.data.copy_(self.own[index])  # autograd must not count that as a write
        return [not known for known in is_known]
