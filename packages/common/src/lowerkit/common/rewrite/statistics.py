"""The statistics and remarks of passes and rules."""

import collections
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Event:
    """One outcome of a rule: it fired or declined."""

    rule: str
    fired: bool
    reason: str = ""
    """Why the rule declined, or the text that it passed to `edit.note`."""
    source: str = ""


@dataclass(frozen=True)
class PassRun:
    """The duration and node counts of one run of a pass, and how often each rule fired in it."""

    name: str
    seconds: float
    nodes_before: int
    nodes_after: int
    fired: dict[str, int]


@dataclass
class Journal:
    """Collects the events and pass runs of one or more pipelines."""

    events: collections.Counter[Event] = field(default_factory=collections.Counter)
    passes: list[PassRun] = field(default_factory=list)
    limit: int | None = None
    """For bisection: the driver stops after this many rewrites."""
    count: int = 0
    last: Event | None = None

    def record(self, event: Event) -> None:
        """Count a rewrite. Rewrites without a note are aggregated by rule, regardless of their source line."""
        self.events[event if event.reason else Event(event.rule, True)] += 1
        self.count, self.last = self.count + 1, event

    @property
    def fired(self) -> collections.Counter[str]:
        """How often each rule changed the graph."""
        counts: collections.Counter[str] = collections.Counter()
        for event, count in self.events.items():
            if event.fired:
                counts[event.rule] += count
        return counts

    @property
    def declined(self) -> list[Event]:
        return [event for event in self.events if not event.fired]
