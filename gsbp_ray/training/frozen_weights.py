"""A checkpoint holds a checksum in place of each weight that building the model gives again."""

from typing import Any

from torch import nn

from gsbp_ray.compression.replica.checksums import checksums
from gsbp_ray.compression.replica.sharding import like, local_part
from gsbp_ray.errors import SetupError


class FrozenWeights:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = self._checksums()

    def model_state(self) -> dict[str, Any]:
        """A frozen weight that the model changes itself, as a teacher's, is saved."""
        frozen = dict(self._checksums().items() & self._built.items())
        state = {n: local_part(t) for n, t in self._model.state_dict().items() if n not in frozen}
        return {"model": state, "frozen": frozen}

    def load_model(self, state: dict[str, Any]) -> None:
        frozen = state.get("frozen", {})
        if changed := sorted(name for name in frozen if self._built.get(name) != frozen[name]):
            raise SetupError(
                f"the frozen weight {changed[0]} is not what it was when the checkpoint was saved. "
                "Put back the weights that the job began with, and resume it."
            )
        own, saved = self._model.state_dict(), state["model"]
        if other := sorted(own.keys() ^ {*frozen, *saved}):
            raise SetupError(f"only one of the model and its checkpoint has {other[0]}")
        # Not strictly, since a quantised layer saves more than it loads.
        self._model.load_state_dict({n: like(own[n], t) for n, t in saved.items()}, strict=False)

    def _checksums(self) -> dict[str, int]:
        state = self._model.state_dict(keep_vars=True).items()
        frozen = {n: t for n, t in state if isinstance(t, nn.Parameter) and not t.requires_grad}
        sums = checksums([*map(local_part, frozen.values())]).tolist() if frozen else []
        return dict(zip(frozen, sums, strict=True))
