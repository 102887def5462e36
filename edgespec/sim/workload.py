"""Generates the requests of a run: when each device asks for a reply, and how long the prompt and the reply are."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

import numpy as np

from edgespec.core.errors import UsageError
from edgespec.core.ngram import Corpus
from edgespec.sim.experiment import Experiment
from edgespec.sim.phone import Phone, ReplyRecord
from edgespec.sim.results import Row
from edgespec.sim.sources import TokenSource
from edgespec.sim.traces import Arrival
from edgespec.sim.virtual_time import Clock
from edgespec.sim.workload_check import trace_period_s

# In a closed loop, the first requests are spread over this time plus the shortest think time.
_START_SPREAD_S = 1.0
# A real device's text store holds about this many replies.
_REMEMBERED_REPLIES = 500


@dataclass
class _User:
    """The requests of one device."""

    device: int
    phone: Phone
    rng: np.random.Generator
    # The first request in the queue is in progress, and `record` is its reply. The others wait for it.
    queue: deque[Arrival] = field(default_factory=deque)
    record: ReplyRecord = field(default_factory=lambda: ReplyRecord(0.0))
    requests_made: int = 0
    past_replies: deque[list[int]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_REPLIES))


class Workload:
    """Schedules requests on the clock as soon as it is made.

    In a closed loop, each device asks again a think time after its reply ends. In an open loop, each device's requests
    are a Poisson process, or those of a trace go to the devices in turn. A device runs one reply at a time, and queues
    the rest.
    """

    def __init__(self, experiment: Experiment, clock: Clock, phones: Sequence[Phone], source: TokenSource) -> None:
        self._scenario = experiment.scenario
        self._config = experiment.scenario.workload
        self._groups = self._scenario.groups()
        self._clock = clock
        self._source = source
        self._users = [
            _User(device, phone, np.random.default_rng([self._scenario.seed, 4, device]))
            for device, phone in enumerate(phones)
        ]
        self._finished: list[Row] = []

        if self._config.arrivals == "closed":
            for user in self._users:
                self._think(user, user.rng.random() * (_START_SPREAD_S + self._config.think_s.low))
        elif experiment.arrivals:
            self._schedule_next(self._trace_arrivals(experiment.arrivals))
        else:
            self._schedule_next(self._poisson_arrivals())

    def replies(self) -> list[Row]:
        """Returns a row for every request so far, in order of arrival, including those in progress or queued."""
        rows = list(self._finished)
        for user in self._users:
            for place, arrival in enumerate(user.queue):
                record = user.record if place == 0 else ReplyRecord(0.0)
                rows.append(self._reply_row(user.device, user.requests_made - 1 + place, arrival, record))
        return sorted(rows, key=lambda row: row["asked_s"])

    def _draw_arrival(self, user: _User, at_s: float, rng: np.random.Generator) -> Arrival:
        prompt_tokens, reply_tokens = self._scenario.lengths(self._groups[user.device])
        return Arrival(at_s, round(prompt_tokens.at(rng.random())), round(reply_tokens.at(rng.random())))

    def _poisson_arrivals(self) -> Iterator[tuple[_User, Arrival]]:
        """Each request goes to a random device, which splits one Poisson process into independent ones."""
        rng = np.random.default_rng([self._scenario.seed, 5])
        device_rng = np.random.default_rng([self._scenario.seed, 6])
        at_s = 0.0
        while True:
            at_s += rng.exponential(1 / self._config.rate_per_s)
            user = self._users[device_rng.integers(len(self._users))]
            yield user, self._draw_arrival(user, at_s, rng)

    def _trace_arrivals(self, trace: Sequence[Arrival]) -> Iterator[tuple[_User, Arrival]]:
        period_s = trace_period_s(trace)
        for index in count() if self._config.loop else range(len(trace)):
            lap, place = divmod(index, len(trace))
            at_s = (lap * period_s + trace[place].at_s) / self._config.speed
            yield self._users[index % len(self._users)], trace[place]._replace(at_s=at_s)

    def _schedule_next(self, arrivals: Iterator[tuple[_User, Arrival]]) -> None:
        """Schedules one arrival of an open loop. The one after it is scheduled when that time comes."""
        if upcoming := next(arrivals, None):
            user, arrival = upcoming
            self._clock.at(arrival.at_s, partial(self._arrive, user, arrival))
            self._clock.at(arrival.at_s, partial(self._schedule_next, arrivals))

    def _think(self, user: _User, seconds: float) -> None:
        arrival = self._draw_arrival(user, self._clock.now + seconds, user.rng)
        self._clock.at(arrival.at_s, partial(self._arrive, user, arrival))

    def _arrive(self, user: _User, arrival: Arrival) -> None:
        user.queue.append(arrival)
        if len(user.queue) == 1:
            self._start_reply(user)

    def _start_reply(self, user: _User) -> None:
        arrival = user.queue[0]
        reply_tokens = min(arrival.reply_tokens, self._scenario.server.context)
        request = self._source.request(user.device, user.requests_made, arrival.prompt_tokens, reply_tokens)
        user.requests_made += 1
        server = self._scenario.server
        request = replace(request, no_lookup=not (server.lookup or server.draft_profile))
        request = replace(request, device=str(user.device), group=self._groups[user.device])
        if image_bytes := self._scenario.workload.image_bytes:
            request = replace(request, uploads=(bytes(image_bytes),))
        if self._scenario.mode == "lockstep":
            request = replace(request, mode="lockstep", rule=self._scenario.rule)
        user.record = user.phone.ask(request, partial(self._finish_reply, user), self._clock.now - arrival.at_s)

    def _finish_reply(self, user: _User) -> None:
        # A reply whose servers are all down has failed, and the run goes on.
        if user.record.refusal and user.record.refusal.status != "UNAVAILABLE":
            raise UsageError(f"the server refused a request: {user.record.refusal}")
        self._finished.append(self._reply_row(user.device, user.requests_made - 1, user.queue.popleft(), user.record))
        if self._scenario.models.memory:
            user.past_replies.append(user.record.tokens)
            user.phone.corpus = Corpus(user.past_replies)
        if self._config.arrivals == "closed":
            self._think(user, self._config.think_s.at(user.rng.random()))
        elif user.queue:
            self._start_reply(user)

    def _reply_row(self, device: int, index: int, arrival: Arrival, record: ReplyRecord) -> Row:
        """Describes a reply that ends now, or that is still open at the end of the run."""
        commit_times_s = [at_s for at_s, _ in record.commits]
        finished = any(commit.finish_reason for _, commit in record.commits)
        # A reply that has not ended is still waiting for its next commit.
        gaps_s = np.diff(commit_times_s if finished else [*commit_times_s, self._clock.now])
        return {
            "device": device,
            "asked_s": arrival.at_s,
            "tokens": len(record.tokens),
            "accepted": record.accepted,
            "ttft_s": commit_times_s[0] - arrival.at_s if commit_times_s else None,
            "latency_s": commit_times_s[-1] - arrival.at_s if finished else None,
            "tokens_per_s": record.tokens_per_s or None,
            "longest_gap_s": float(gaps_s.max()) if len(gaps_s) else None,
            "reply": index,
            "measured": arrival.at_s >= self._scenario.warmup_s,
            "waited_s": self._clock.now - arrival.at_s,
            "failed": record.error is not None,
            "asked_tokens": arrival.reply_tokens,
            "server": record.server,
            "moves": record.moves,
        }
