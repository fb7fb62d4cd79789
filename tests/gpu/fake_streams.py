"""Streams, events and graph capture, by the rules of NVIDIA's programming guide.

Work runs at once, except while it is captured or the GPU is `busy`. Then it runs in the worst order
that the waits allow: the latest first.
"""

import contextlib
from collections import defaultdict
from typing import NamedTuple

LEGACY = 0, 1  # the default stream's handles


class Refused(Exception):
    """The end of an error's name."""


class _Step:
    def __init__(self, action, after):
        self.action, self.after = action, after


class _Graph:
    def __init__(self, is_blocking):
        self.steps, self.is_blocking, self.error = [], is_blocking, None

    def spoil(self, error):
        self.error = self.error or f"STREAM_CAPTURE_{error}"
        raise Refused(f"STREAM_CAPTURE_{error}")


class Mark(NamedTuple):
    """What an event holds: a stream's last steps."""

    steps: tuple = ()
    graph: _Graph | None = None


def _run(steps, done):
    for step in reversed(steps):
        if step not in done:
            _run(step.after, done)
            done.add(step)
            step.action()


class Streams:
    def __init__(self):
        self._marks, self.destroyed = defaultdict(Mark), set()
        self._waiting, self._done = None, set()

    def graphs(self):
        return {mark.graph for mark in list(self._marks.values())} - {None}

    def barring(self, stream):
        """The captures that a use of this stream would depend on."""
        return [graph for graph in self.graphs() if graph.is_blocking and stream in LEGACY]

    def mark(self, stream):
        assert type(stream) is int and stream not in self.destroyed
        for graph in self.barring(stream):
            graph.spoil("IMPLICIT")
        return self._marks[stream]

    def enqueue(self, stream, action):
        steps, graph = self.mark(stream)
        queue = graph.steps if graph else self._waiting
        if queue is None:
            action()
        else:
            queue.append(_Step(action, steps))
            self._marks[stream] = Mark((queue[-1],), graph)

    def wait(self, stream, event):
        steps, graph = self.mark(stream)
        if graph and graph is not event.graph:
            graph.spoil("MERGE" if event.graph else "ISOLATION")
        if event.graph and stream in LEGACY:
            event.graph.spoil("IMPLICIT")
        own = steps if graph is event.graph else ()  # or else it joins the capture
        self._marks[stream] = Mark(own + event.steps, event.graph)

    def is_done(self, mark):
        if mark.graph:
            mark.graph.spoil("UNSUPPORTED")
        return self._done.issuperset(mark.steps)

    def finish(self, mark):
        if not self.is_done(mark):
            _run(mark.steps, self._done)

    @contextlib.contextmanager
    def busy(self):
        self._waiting = waiting = []
        try:
            yield
        finally:
            self._waiting = None
            _run(waiting, self._done)

    @contextlib.contextmanager
    def capture(self, stream, is_blocking=False):
        """Record work without doing it. Yields a function that replays it."""
        graph = _Graph(is_blocking)
        self._marks[stream] = Mark((), graph)
        try:
            yield lambda: _run(graph.steps, set())
            assert not graph.error, graph.error
            joined, steps = set(), list(self._marks[stream].steps)
            while steps:
                joined.add(step := steps.pop())
                steps += set(step.after) - joined
            assert joined == set(graph.steps), "STREAM_CAPTURE_UNJOINED"
        finally:
            for other in [s for s, mark in self._marks.items() if mark.graph is graph]:
                del self._marks[other]
