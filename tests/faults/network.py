"""What lies between a simulated phone and its server, and the ways in which it breaks."""

from dataclasses import dataclass, field, replace
from functools import partial

from edgespec.core.errors import Refusal
from edgespec.core.messages import Cancel, Open
from edgespec.wire import codec
from tests.fakes import World


class Daemon(World):
    """A simulated server that tells queued replies their places, and can be killed."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.alive = True
        self._senders = []

    def call(self, send, turns=None):
        self._senders.append(send)
        return self.server.call(send, turns)

    def run(self, batch):
        for reply_id, update in self.verifier.queue_updates(self.clock.now):
            self.clock.at(self.clock.now, partial(self._senders[reply_id], update))
        return self.target.run(batch)


@dataclass
class Address:
    """A server as a phone sees it: a name, a number, and a function that places a call to it."""

    address: str
    number: int
    call: object


@dataclass
class StallingPipe:
    """A pipe that delivers nothing before `until`."""

    pipe: object
    until: float = 0.0

    def arrival(self, size_bytes, now):
        return self.pipe.arrival(size_bytes, max(now, self.until))


@dataclass
class Call:
    """One call, through the real codec. `daemon` is None if nothing listens at the address.

    Once the call is silent, neither end hears the other, and neither is told.
    """

    daemon: Daemon | None
    device: str
    deliver: object
    turns: object
    silent: bool = False
    held: list = field(default_factory=list)

    def __post_init__(self):
        if self.connected:
            self._send_to_daemon = self.daemon.call(self._down, self.turns)

    @property
    def connected(self):
        return self.daemon is not None and self.daemon.alive

    def __call__(self, message):
        if self.silent:
            self.held.append(message)
        else:
            self._up(message)

    def release_held(self):
        """What the device sent into the silence arrives after all."""
        while self.held:
            self._up(self.held.pop(0))

    def _up(self, message):
        if not isinstance(message, Cancel):
            message = codec.decode_up(codec.encode_up(message))
        if isinstance(message, Open):
            message = replace(message, device=self.device)
        if self.connected:
            self._send_to_daemon(message)

    def _down(self, message):
        if not self.connected or self.silent:
            return
        if not isinstance(message, Refusal):
            message = codec.decode_down(codec.encode_down(message))
        self.deliver(message)
