"""Plan a "phases" step. Its algorithms all give the same bits."""

from ...program.schedule import Algorithm, choose
from ...program.steps import Step
from ..engine.jobs import Planned
from .apart import PhasesApart
from .buffered import BufferedPhases
from .depthwise import DepthwisePhases

ALGORITHMS: list[Algorithm] = [DepthwisePhases, PhasesApart, BufferedPhases]


def phases(step: Step, available: int) -> Planned:
    launches: Planned = choose(ALGORITHMS, step, available).best.launches()
    return launches
