"""A checkpoint holds a checksum in place of each weight that building the model gives again."""

from typing import Any

from torch import nn

from gsbp_ray.compression.replica.checksums import checksums
from gsbp_ray.errors import SetupError


class FrozenWeights:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = self._checksums()

    def model_state(self) -> dict[str, Any]:
        """A frozen weight that the model changes itself, as a teacher's, is saved."""
        frozen = dict(self._checksums().items() & self._built.items())
        state = self._model.state_dict()
        return {"model": {n: t for n, t in state.items() if n not in frozen}, "frozen": frozen}

    def load_model(self, state: dict[str, Any]) -> None:
        frozen = state.get("frozen", {})
        if changed := sorted(name for name in frozen if self._built.get(name) != frozen[name]):
            raise SetupError(
                f"the frozen weight {changed[0]} is not what it was when the checkpoint was saved. "
                "Put back the weights that the job began with, and resume it."
            )
        own = self._model.state_dict()
        self._model.load_state_dict({name: own[name] for name in frozen} | state["model"])

    def _checksums(self) -> dict[str, int]:
        state = self._model.state_dict(keep_vars=True).items()
        frozen = {n: t for n, t in state if isinstance(t, nn.Parameter) and not t.requires_grad}
        sums = checksums([*frozen.values()]).tolist() if frozen else []
        return dict(zip(frozen, sums, strict=True))
