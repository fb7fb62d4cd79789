"""Make each phase of a transposed convolution where it belongs in the result."""

from collections.abc import Iterable, Iterator

from ...kernels.cpu.engine import launch
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.transposed.lockstep import Lockstep, Member, lockstep
from ...program.phases import apart
from ...program.steps import Operand, Step
from ..convolution import Convolutions
from ..engine import jobs
from ..engine.jobs import Launch


class PhasesApart:
    name = "phases apart"

    def __init__(self, step: Step, available: int) -> None:
        self._convolutions = Convolutions(list(apart(step)), available)
        self.cycles = self._convolutions.cycles

    def launches(self) -> Iterator[Launch]:
        yield in_lockstep(self._convolutions.launches())


def in_lockstep(launches: Iterable[Launch]) -> Launch:
    """One launch that does all of these."""
    first, *others = launches
    if not others:
        return first
    tables, members, end = Tables(), [], 0
    operands: list[Operand] = []
    shared: dict[int, Member] = {}
    for work, own, _ in (first, *others):
        if id(work) not in shared:
            tables.keep(work.tables)
            shared[id(work)] = Member(
                task=work.task,
                details=tables.add(work.details),
                tasks=work.blocking.tasks,
                first_operand=0,
                workspace=end,
            )
            end += launch.pitch(work.scratch_bytes)
        members.append(shared[id(work)]._replace(first_operand=len(operands)))
        operands += own
    blockings = [each.work.blocking for each in (first, *others)]
    blocking = first.work.blocking._replace(
        tasks=max(each.tasks for each in blockings),
        threads=max(each.threads for each in blockings),
        cycles=sum(each.cycles for each in blockings),
    )
    details = Lockstep(tables.add(members), len(members), blocking.tasks)
    return Launch(jobs.Work(lockstep(), details, tables, blocking, end), tuple(operands))
