"""What `convert` was asked for, and so what a model may not do."""

import dataclasses
from collections.abc import Sequence
from typing import Any

CIRCULAR = "circular", "circular"
_NO_RULE = (
    "and no rule covers it. Rewrite it with layers of the data's own rank, or convert only the "
    "parts around it"
)


def in_one_form(modes: Sequence[str]) -> tuple[str, ...]:
    """A mode that all axes share is kept as a pair, and serves every rank."""
    return (modes[0],) * 2 if len(set(modes)) == 1 else tuple(modes)


@dataclasses.dataclass
class Rules:
    """A converted module stores these fields in a dict, and older pickles hold the class."""

    modes: tuple[str, ...] | None = None  # `in_one_form`; None keeps each layer's own
    downsample: str | None = None
    name: str = ""  # of the layer, in its model
    model: str = ""  # the name of the model's class
    is_whole: bool = False  # whether this is the model that was converted, and not a part of it

    @property
    def padding_mode(self) -> Any:
        """The modes as a user writes them."""
        return self.modes[0] if self.modes and len(set(self.modes)) == 1 else self.modes

    def modes_for(self, rank: int) -> tuple[str, ...] | None:
        """None also if they name another number of axes."""
        modes = self.modes
        if modes is None or len(modes) == rank:
            return modes
        return modes[:1] * rank if len(set(modes)) == 1 else None

    @property
    def is_polyphase(self) -> bool:
        return self.downsample == "polyphase"

    @property
    def changes_anything(self) -> bool:
        return bool(self.modes or self.downsample)

    def refusal(self, what: str) -> ValueError:
        asked = (
            f"downsample={self.downsample!r}"
            if self.downsample
            else f"padding_mode={self.padding_mode!r}"
        )
        return ValueError(f"layer {self.name!r} cannot take {asked}: {what}")

    # Each of these hears that an operation with no rule does something to the image's axes.

    def pads(self, operation: str, mode: str | None = None) -> None:
        if self.modes and self.modes != (mode, mode):
            raise self.refusal(f"{operation} pads the image's axes, {_NO_RULE}")

    def interpolates(self, operation: str) -> None:
        if self.modes and "circular" in self.modes:
            raise self.refusal(f"{operation} does not wrap round the image's axes, {_NO_RULE}")

    def strides(self, operation: str) -> None:
        if self.downsample:
            raise self.refusal(f"{operation} subsamples the image's axes, {_NO_RULE}")

    def resizes(self, operation: str) -> None:
        if self.is_polyphase:
            raise self.refusal(f"{operation} crops or resamples the image's axes, {_NO_RULE}")
