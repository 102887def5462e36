"""When each device asks for a reply, and of what size."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from edgespec.core.errors import UsageError
from edgespec.core.messages import Mode
from edgespec.core.ngram import Corpus
from edgespec.sim.experiment import Experiment
from edgespec.sim.phone import Phone, ReplyRecord
from edgespec.sim.results import Row
from edgespec.sim.sources import Source
from edgespec.sim.traces import Arrival
from edgespec.sim.virtual_time import Clock

# Closed-loop devices make their first requests within this time.
_START_S = 1.0
# About as many replies as a device's memory holds.
_REMEMBERED = 500


class Workload:
    """Poisson and recorded requests go to the devices in turn. Each device has one reply open, and queues the rest."""

    def __init__(
        self, experiment: Experiment, mode: Mode, clock: Clock, phones: Sequence[Phone], source: Source
    ) -> None:
        self._scenario, self._settings = experiment.scenario, experiment.scenario.workload
        self._mode, self._clock, self._phones, self._source = mode, clock, phones, source
        self._rngs = [np.random.default_rng([self._scenario.seed, 4, device]) for device in range(len(phones))]
        self._queues: list[deque[Arrival]] = [deque() for _ in phones]
        self._said: list[deque[list[int]]] = [deque(maxlen=_REMEMBERED) for _ in phones]
        self._asked = [0] * len(phones)
        self._open: dict[int, ReplyRecord] = {}
        self._ended: list[Row] = []
        if self._settings.arrivals == "closed":
            for device, rng in enumerate(self._rngs):
                self._think(device, rng.random() * (_START_S + self._settings.think_s.low))
        else:
            recorded = (each._replace(at_s=each.at_s / self._settings.speed) for each in experiment.arrivals or ())
            self._next(enumerate(recorded if experiment.arrivals else self._poisson()))

    def replies(self) -> list[Row]:
        """Also those that have not ended or begun."""
        waiting = [
            _row(device, arrival, ReplyRecord(0.0) if place else self._open[device])
            for device, queue in enumerate(self._queues)
            for place, arrival in enumerate(queue)
        ]
        return sorted(self._ended + waiting, key=lambda row: row["asked_s"])

    def _sized(self, at_s: float, rng: np.random.Generator) -> Arrival:
        spans = self._settings.prompt_tokens, self._settings.reply_tokens
        return Arrival(at_s, *(round(span.at(rng.random())) for span in spans))

    def _poisson(self) -> Iterator[Arrival]:
        rng, at_s = np.random.default_rng([self._scenario.seed, 5]), 0.0
        while True:
            at_s += rng.exponential(1 / self._settings.rate_per_s)
            yield self._sized(at_s, rng)

    def _next(self, arrivals: Iterator[tuple[int, Arrival]]) -> None:
        if following := next(arrivals, None):
            index, arrival = following
            self._clock.at(arrival.at_s, partial(self._arrive, index % len(self._phones), arrival))
            self._clock.at(arrival.at_s, partial(self._next, arrivals))

    def _think(self, device: int, seconds: float) -> None:
        arrival = self._sized(self._clock.now + seconds, self._rngs[device])
        self._clock.at(arrival.at_s, partial(self._arrive, device, arrival))

    def _arrive(self, device: int, arrival: Arrival) -> None:
        self._queues[device].append(arrival)
        if device not in self._open:
            self._ask(device)

    def _ask(self, device: int) -> None:
        _, prompt_tokens, reply_tokens = self._queues[device][0]
        reply_tokens = min(reply_tokens, self._scenario.server.context)
        request = self._source.request(device, self._asked[device], prompt_tokens, reply_tokens)
        self._asked[device] += 1
        request = replace(request, no_lookup=not self._scenario.server.lookup)
        if self._mode == "lockstep":
            request = replace(request, mode="lockstep", rule=self._scenario.rule)
        self._open[device] = self._phones[device].ask(request, partial(self._done, device))

    def _done(self, device: int) -> None:
        record = self._open.pop(device)
        if record.refusal:
            raise UsageError(f"the server refused a request: {record.refusal}")
        self._ended.append(_row(device, self._queues[device].popleft(), record))
        if self._scenario.models.memory:
            self._said[device].append(record.tokens)
            self._phones[device].corpus = Corpus(self._said[device])
        if self._settings.arrivals == "closed":
            self._think(device, self._settings.think_s.at(self._rngs[device].random()))
        elif self._queues[device]:
            self._ask(device)


def _row(device: int, arrival: Arrival, record: ReplyRecord) -> Row:
    times = [at for at, _ in record.commits]
    finished = bool(times and record.commits[-1][1].finish_reason)
    return {
        "device": device,
        "asked_s": arrival.at_s,
        "tokens": len(record.tokens),
        "accepted": record.accepted,
        "ttft_s": times[0] - arrival.at_s if times else None,
        "latency_s": times[-1] - arrival.at_s if finished else None,
        "tokens_per_s": record.tokens_per_s or None,
        "longest_gap_s": float(np.diff(times).max()) if times[1:] else None,
    }
