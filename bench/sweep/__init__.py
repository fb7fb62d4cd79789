"""The suites of `bench.sweep`. Each is a module of this package that defines `SUITE`."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

NAMES = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "__main__"]
Times = dict[str, dict[str, float]]  # seconds, by engine and by problem name
Problem = Any  # a picklable dataclass with a unique `name`


def changed_fields(problem: Problem) -> str:
    """The fields without a default by their values, then those that differ from their default."""

    def text(field: dataclasses.Field[Any], value: object) -> str:
        if field.default is not dataclasses.MISSING:
            return f"{field.name}={value}" * (value != field.default)
        return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)

    fields = dataclasses.fields(problem)
    return " ".join(filter(None, (text(field, getattr(problem, field.name)) for field in fields)))


@dataclasses.dataclass(frozen=True)
class Suite:
    problems: Callable[[int], Iterator[Problem]]  # without end, from a seed
    # The call to time for an engine and a problem. It may raise `engines.Unsupported`.
    call: Callable[[str, Problem], Callable[[], Any]]
    rivals: Mapping[str, Sequence[str]]  # each of our engines, and the peers it is compared with
    # Engines must return arrays or tensors, or tuples of them, of equal shapes, that differ by at
    # most this share of their RMS. It is None if `call` checks the result itself.
    tolerance: Callable[[Problem], float] | None
    page: str  # `--write` rewrites this page between <!-- figure --> and <!-- /figure -->
    figure: str = "sweep"
    count: int = 320
    titles: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of our engines
    listed: Sequence[str] = ()  # whose worst problems the page lists; all our engines if empty
    ceiling: Callable[[Problem], float] | None = None  # the least seconds the machine allows
    family: Callable[[Problem], str] | None = None  # gives a table of means for each family
    result: Callable[[str], str] = lambda engine: ""  # engines must agree only if this is equal

    @property
    def engines(self) -> list[str]:
        peers = dict.fromkeys(peer for peers in self.rivals.values() for peer in peers)
        return [*self.rivals, *peers, *["ceiling"] * bool(self.ceiling)]


def load(name: str) -> Suite:
    suite: Suite = importlib.import_module(f"{__name__}.{name}").SUITE
    return suite
