"""What lies between a simulated phone and its server, and the ways in which it breaks."""

from dataclasses import dataclass, field, replace
from functools import partial

from edgespec.core.errors import Refusal
from edgespec.core.messages import Cancel, Open
from edgespec.wire import codec
from tests.fakes import World


class Daemon(World):
    """Tells queued replies of their places, and can be killed."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.alive = True
        self._sends = []

    def call(self, send):
        self._sends.append(send)
        return self.server.call(send)

    def run(self, batch):
        for reply_id, news in self.verifier.news(self.clock.now):
            self.clock.at(self.clock.now, partial(self._sends[reply_id], news))
        return self.target.run(batch)


@dataclass
class Stalling:
    """A pipe that delivers nothing before `until`."""

    pipe: object
    until: float = 0.0

    def arrival(self, size_bytes, now):
        return self.pipe.arrival(size_bytes, max(now, self.until))


@dataclass
class Call:
    """One call, through the real codec. Once it is silent, neither end hears the other, and neither is told."""

    daemon: Daemon
    device: str
    deliver: object
    silent: bool = False
    held: list = field(default_factory=list)

    def __post_init__(self):
        self._receive = self.daemon.call(self._down)

    def __call__(self, message):
        if self.silent:
            self.held.append(message)
        else:
            self._up(message)

    def thaw(self):
        """What the device sent into the silence arrives after all."""
        while self.held:
            self._up(self.held.pop(0))

    def _up(self, message):
        if not isinstance(message, Cancel):
            message = codec.decode_up(codec.encode_up(message))
            if isinstance(message, Open):
                message = replace(message, device=self.device)
        if self.daemon.alive:
            self._receive(message)

    def _down(self, message):
        if self.daemon.alive and not self.silent:
            self.deliver(message if isinstance(message, Refusal) else codec.decode_down(codec.encode_down(message)))
