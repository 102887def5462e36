"""One of a run's servers, over the whole run: it announces its load, may fail and restart, and counts its work."""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import NamedTuple

from edgespec.core.errors import Refusal
from edgespec.core.interfaces import ServerDrafter, TimedDrafter
from edgespec.core.messages import ModelInfo
from edgespec.sim.experiment import Experiment
from edgespec.sim.length_predictor import LengthPredictor
from edgespec.sim.results import Row
from edgespec.sim.round_timer import Turns
from edgespec.sim.scenario import Failure
from edgespec.sim.sources import ModelSet
from edgespec.sim.virtual_time import Call, Clock, SendDown, Silence, SimulatedServer
from edgespec.verifier.planner import Planner
from edgespec.verifier.reply import ServerReply
from edgespec.verifier.status import WAITING
from edgespec.verifier.verifier import Verifier

# A daemon announces its load this often.
ANNOUNCE_PERIOD_S = 0.5
# A broker withdraws a silent daemon's announcement after one and a half of its MQTT keep-alive periods.
LAST_WILL_S = 15.0
_COUNTS = ("tokens", "prompt_tokens", "preempted")


class Announcement(NamedTuple):
    """A server's load. Only with placement by predicted length does it have the figures in tokens."""

    running: int = 0
    waiting: int = 0
    running_tokens: float = 0.0
    waiting_tokens: float = 0.0
    mean_reply_tokens: float = 1.0


class Site:
    """Starts its server at once. A restarted server remembers nothing, so `make_planner` is called again for it."""

    def __init__(
        self,
        number: int,
        experiment: Experiment,
        models: ModelSet,
        clock: Clock,
        make_planner: Callable[[], Planner],
        draft_model: ServerDrafter | None,
    ) -> None:
        scenario = experiment.scenario
        self.number = number
        self.address = f"server {number}"
        # This is what devices find at the broker, which is nothing once it knows that the server has gone.
        self.announcement: Announcement | None = None
        self._experiment = experiment
        self._models = models
        self._clock = clock
        self._make_planner = make_planner
        self._draft_model = draft_model
        self._slowdown = scenario.server.slowdown * scenario.servers.slowdown_of(number)
        # The server that runs now comes last, after those that have failed.
        self._servers: list[SimulatedServer] = []
        self._warmup_totals: Row = {}
        self._sampled_loads: list[tuple[int, int]] = []
        self._failures = [each for each in scenario.failures.values() if each.server == number]

        self._start()
        for failure in sorted(self._failures, key=lambda failure: failure.at_s):
            clock.at(failure.at_s, partial(self._fail, failure))
            if failure.lasts_s:
                clock.at(failure.ends_at_s, self._start)
        if scenario.servers.count > 1:
            # Daemons do not announce in step with each other.
            clock.at(ANNOUNCE_PERIOD_S * number / scenario.servers.count, self._announce)

    def call(self, send: SendDown, turns: Turns) -> Call:
        return self._servers[-1].call(send, turns)

    def sample(self) -> None:
        """Call it at each of the timeline's times, of which the end of the warm-up is one."""
        server = self._servers[-1]
        counts = server.verifier.counts
        if self._clock.now <= self._experiment.scenario.warmup_s:
            self._warmup_totals = self._totals()
        else:
            self._sampled_loads.append((0, 0) if server.has_failed else (counts.running, counts.waiting))

    def row(self) -> Row:
        """Describes the time after the warm-up. Call it at the end of the run."""
        scenario = self._experiment.scenario
        totals = {name: total - self._warmup_totals.get(name, 0) for name, total in self._totals().items()}
        down_s = 0.0
        for failure in self._failures:
            down_s += max(0.0, min(failure.ends_at_s, scenario.end_s) - max(failure.at_s, scenario.warmup_s))
        return {
            "server": self.number,
            "slowdown": self._slowdown,
            **{name: totals[name] for name in _COUNTS},
            "tokens_per_s": totals["tokens"] / scenario.duration_s,
            "busy_share": totals["busy_s"] / scenario.duration_s,
            "running": fmean(running for running, _ in self._sampled_loads),
            "waiting": fmean(waiting for _, waiting in self._sampled_loads),
            "down_s": down_s,
        }

    def _totals(self) -> Row:
        totals = {name: sum(getattr(server.verifier.counts, name) for server in self._servers) for name in _COUNTS}
        return totals | {"busy_s": sum(server.busy_s for server in self._servers)}

    def _start(self) -> None:
        experiment = self._experiment
        config = experiment.scenario.server
        models = self._models
        curve = experiment.server.curve(self._slowdown)
        drafter = None
        if self._draft_model and experiment.server_drafter:
            drafter = TimedDrafter(self._draft_model, experiment.server_drafter.curve(self._slowdown))
        context = min(config.context, models.cache_tokens)
        verifier = Verifier(
            ModelInfo("target", bytes(16), bytes(16), len(models.vocabulary.pieces), context, exact=True),
            models.vocabulary,
            curve,
            self._make_planner(),
            cache_tokens=models.cache_tokens,
            sequences=models.sequences,
            lossy=True,
            head=models.head,
            lookup=config.lookup,
            draft_curve=drafter.curve if drafter else None,
        )
        self._predictor = LengthPredictor()
        verifier.on_finish = self._predictor.learn
        if experiment.scenario.servers.order == "predicted-length":
            verifier.due_at = self._due_at
        self._servers.append(
            SimulatedServer(self._clock, verifier, models.target, curve, config.overhead_s, config.latency_s, drafter)
        )
        self.announcement = self._current_load()

    def _due_at(self, reply: ServerReply, now: float) -> float:
        """The longer a reply looks, the later it is due. None that comes over `patience` after it can pass it."""
        return now + self._experiment.scenario.servers.patience_s * self._predictor.share_shorter(reply)

    def _fail(self, failure: Failure) -> None:
        server = self._servers[-1]
        if failure.kind == "reset":
            server.fail(Refusal("the connection was reset", "UNAVAILABLE"))
            self._withdraw(server)
        else:
            server.fail(Silence())
            self._clock.at(self._clock.now + LAST_WILL_S, partial(self._withdraw, server))

    def _withdraw(self, failed: SimulatedServer) -> None:
        if failed is self._servers[-1]:
            self.announcement = None

    def _announce(self) -> None:
        if not self._servers[-1].has_failed:
            self.announcement = self._current_load()
        if self._clock.now < self._experiment.scenario.end_s:
            self._clock.at(self._clock.now + ANNOUNCE_PERIOD_S, self._announce)

    def _current_load(self) -> Announcement:
        verifier = self._servers[-1].verifier
        if self._experiment.scenario.servers.association != "predicted-length":
            return Announcement(verifier.counts.running, verifier.counts.waiting)
        replies = verifier.replies.values()
        return Announcement(
            verifier.counts.running,
            verifier.counts.waiting,
            running_tokens=sum(self._predictor.tokens_left(each) for each in replies if each.status not in WAITING),
            waiting_tokens=sum(self._predictor.tokens_left(each) for each in replies if each.status in WAITING),
            mean_reply_tokens=self._predictor.mean_tokens,
        )
