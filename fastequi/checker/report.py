"""What `check_equivariance` found, and the words for it."""

from dataclasses import dataclass, field
from typing import Any

from ..problem.options import Pair
from .evidence import Evidence

_FLOAT32_ROUNDING = 1e-4


@dataclass(frozen=True, repr=False, kw_only=True)
class Report:
    """The result of `check_equivariance`. Print it, or call `plot`.

    Attributes:
        verdict: "invariant", "equivariant", "adaptive", "strided", "interior" or "broken".
        bitwise: whether the verdict holds to the last bit.
        errors: each shift's largest error, over the output's variation.
        stride, upsampling: shifting the input by `stride` moves the output by `upsampling`. Each
            is an integer, or a pair if rows and columns differ.
        border: for "interior", the width in output cells of the band that is not equivariant.
        consistency: for a classifier, the share of shifts that keep the top class; else None.
        causes: those that apply of "stride", "size", "border" and "position".
        rtol: the largest error that counted as rounding.
        fades: whether the border's errors sink below the rounding, so that it may be wider.
    """

    verdict: str
    bitwise: bool
    errors: dict[Pair, float]
    stride: int | Pair
    upsampling: int | Pair = 1
    border: int = 0
    consistency: float | None = None
    causes: tuple[str, ...]
    rtol: float
    fades: bool = False
    _evidence: Evidence = field(compare=False)

    def plot(self) -> Any:
        """A Matplotlib figure of where the error lies, and how it varies with the shift."""
        from .plot import draw

        return draw(str(self), self.errors, self.rtol, self._evidence)

    def __repr__(self) -> str:
        sentences = [self._finding(), *map(self._cause, self.causes)]
        if self.fades:
            sentences.append("Its errors fade into the rounding, so the band may be wider.")
        if self.consistency is not None:
            sentences.append(f"The top class is kept for {self.consistency:.0%} of shifts.")
        return f"{self.verdict}: {' '.join(filter(None, sentences))}"

    def _finding(self) -> str:
        residue, count = self._evidence.residue, len(self.errors)
        tried = f"all {count} shifts tried" if count > 1 else "the shift tried"
        closely = "to the last bit" if self.bitwise else f"up to rounding ({residue:.1e})"
        moves = "the output moves with the input"
        if self.upsampling != 1:
            moves += f", by {self.upsampling} cells for every {self.stride},"
        if self.stride != 1:
            multiples = f"for shifts that are multiples of {self.stride}"
        else:
            multiples = "for every shift tried"
        where = f"except within {_cells(self.border)} of the edges"
        if self.border == 0:
            where = "except for cells that cross an edge"
        wrong = "does not move with the input" if self._evidence.is_image else "changes"
        return {
            "invariant": f"the output is the same for {tried}, {closely}.",
            "equivariant": f"{moves} everywhere for {tried}, {closely}.",
            "adaptive": f"the stride is {self.stride}, yet each shift tried gives a circular shift "
            f"of the output, {closely}.",
            "strided": f"{moves} everywhere {multiples}, {closely}.",
            "interior": f"{moves} {multiples}, {closely}, {where}.",
            "broken": f"the output {wrong}: errors reach {residue:.2g} of its variation.",
        }[self.verdict]

    def _cause(self, cause: str) -> str:
        evidence = self._evidence
        if cause == "size":
            return (
                f"The stride {self.stride} does not divide the size {evidence.size[0]}x"
                f"{evidence.size[1]}, so what wraps around lands between the sampled cells; use a "
                "size that is a multiple of the stride."
            )
        if cause == "border" and self.verdict == "broken":
            return (
                "They are largest at the border, which only circular padding hides. A step that "
                "takes in the whole image, such as a normalisation, would spread them from there."
            )
        if cause == "border":
            if self.border == 0:
                return "The cause is the border that f crops; circular padding would keep it."
            return "Those cells see the border, which only circular padding hides."
        if cause == "stride" and "size" in self.causes:
            return ""
        if cause == "stride" and evidence.is_image:
            return "Other shifts make the stride sample other cells."
        if cause == "stride":
            return (
                f"The cause is a stride: it does not change for multiples of {self.stride}. "
                "Polyphase sampling would keep it for every shift."
            )
        if evidence.residue < _FLOAT32_ROUNDING:
            return (
                "Either f depends slightly on position, or it rounds more coarsely than was "
                f"allowed for; if so, pass a larger rtol than {self.rtol:.1e}."
            )
        if evidence.is_image:
            return "No border or stride explains that: f depends on position."
        return "It depends on position, as it would after a dense layer or non-circular padding."


def _cells(count: int) -> str:
    return f"{count} output cell{'s' * (count != 1)}"
