"""What a ratio buys `gsbp`: how many blocks, and how many bytes."""

import dataclasses
import math
from contextlib import suppress

from gsbp_ray.collective.channel import ring_bytes
from gsbp_ray.compression.auto_ratio import Load, Setting, candidates
from gsbp_ray.compression.kernels import wire
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.roll_call import HEADER_BYTES
from gsbp_ray.compression.update_rule import UpdateRule
from gsbp_ray.errors import SetupError


@dataclasses.dataclass(frozen=True)
class Budget:
    """Each method raises `SetupError` where the model is too small."""

    setup: Setup
    blocks: int
    rule: UpdateRule

    def share(self, setting: Setting) -> int:
        setup = dataclasses.replace(self.setup, ratio=setting.ratio)
        return blocks_per_replica(setup, self.blocks, self.rule.at(*setting).bits, setting.delay)

    def row_bytes(self, setting: Setting) -> int:
        return self.share(setting) * wire.record_size(self.rule.at(*setting).bits)

    def loads(self, delay: int | None) -> dict[Setting, Load]:
        """Of the settings that `auto` may choose, those that this model is large enough for."""
        replicas = self.setup.channel.world_size
        best, *others = (s for s in candidates(delay) if s.ratio >= self.rule.lowest_ratio)
        shares = {best: self.share(best)}
        for setting in others:
            with suppress(SetupError):
                shares[setting] = self.share(setting)
        return {
            setting: Load(share * replicas, 2 * (replicas - 1) * self.row_bytes(setting))
            for setting, share in shares.items()
        }


def blocks_per_replica(setup: Setup, blocks: int, bits: int, delay: int) -> int:
    """How many blocks each replica owns in a step: as many as the budget buys."""
    replicas = setup.channel.world_size
    headers, per_block = (replicas - 1) * HEADER_BYTES, 2 * (replicas - 1) * wire.record_size(bits)
    most = blocks // (replicas * max(delay, 1))  # a block in flight is not drawn again
    if not most:
        in_flight = f" and each of {delay} exchanges in flight" if delay > 1 else ""
        raise SetupError(
            f"gsbp cannot compress this model: it has {blocks} blocks of {wire.BLOCK} values, "
            f"and needs one for each of the {replicas} replicas{in_flight}. Use method='dense'."
        )
    least = headers + max(per_block, ring_bytes(len(setup.sizes), replicas))
    if setup.budget < least:
        reachable = math.floor(10 * setup.ratio_at(least)) / 10
        advice = "Lower the ratio" if reachable >= 1 else "Use method='dense'"
        raise SetupError(
            f"gsbp cannot reach a ratio of {setup.ratio:g} with {setup.size:,} parameters and "
            f"{replicas} replicas: the most it can reach is {reachable:g}. {advice}."
        )
    return min(int((setup.budget - headers) // per_block), most)
