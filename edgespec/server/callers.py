"""Works out which device is calling, and keeps each device to its share of the daemon's time."""

import asyncio
import hashlib
import re
import threading
import time
from dataclasses import dataclass, field

from edgespec.core.errors import Refusal
from edgespec.credentials.folder import Credentials
from edgespec.runtime.cpu_share import CpuShare

# A device's messages are read no faster than this. The cost of all other work is also counted in hints.
HINTS_PER_S = 20_000
_MESSAGE_COST = 8
# A device may get this far ahead of its rate before it has to wait.
_BURST_S = 0.25
_FORGET_AFTER_S = 1.0
_MAX_NAME_LENGTH = 64


@dataclass(frozen=True)
class Identity:
    """What a transport knows about the other end of a call. A device can claim any of it."""

    # The network address.
    peer: str
    # A daemon without credentials takes the device's word for its name.
    claimed_name: str
    # The Authorization header, which is "Bearer TOKEN".
    authorization: str = field(default="", repr=False)
    # True for a user of the daemon's own HTTP server. That has checked the name, and watches for a revoked token.
    via_http: bool = False


@dataclass
class Caller:
    """The state that all calls of one device share."""

    name: str
    open_calls: int = 0
    # The device's messages so far have used up its share of the daemon's time until this moment.
    busy_until: float = 0.0
    # Held while a request is tokenized and its grammar compiled, so that one device occupies one thread at most.
    preparing: asyncio.Lock = field(default_factory=asyncio.Lock)
    preparing_share: CpuShare = field(default_factory=CpuShare)
    # Held by the thread that computes a grammar's mask which is expected to be slow, for the same reason.
    computing_slow_mask: threading.Lock = field(default_factory=threading.Lock)
    # A task for each late mask that a thread is still computing, even if its call has ended.
    late_masks: set[asyncio.Task[None]] = field(default_factory=set)

    @property
    def has_work(self) -> bool:
        return bool(self.open_calls or self.late_masks) or self.preparing.locked()

    def charge(self, hints: int) -> None:
        self.busy_until = max(self.busy_until, time.monotonic()) + hints / HINTS_PER_S

    async def pace(self, hints: int) -> None:
        """Charges the device for one message that costs `hints`, and sleeps if the device is over its rate."""
        self.charge(_MESSAGE_COST + hints)
        wait_s = self.busy_until - _BURST_S - time.monotonic()
        if wait_s > 0:
            await asyncio.sleep(wait_s)


class Callers:
    """The devices that have called lately. With `credentials`, each call needs a token, which names its device."""

    def __init__(self, credentials: Credentials | None) -> None:
        self._credentials = credentials
        self._by_name: dict[str, Caller] = {}

    def identify(self, identity: Identity) -> Caller:
        """Returns the device behind `identity`. Raises a Refusal if it needs a token and has no valid one."""
        name: str | None
        if identity.via_http:
            name = identity.claimed_name
        elif self._credentials:
            name = self._credentials.identify(identity.authorization)
        else:
            name = re.sub(r"\W", "-", identity.claimed_name)[:_MAX_NAME_LENGTH]
        if name is None:
            raise unknown_token_refusal()
        if name not in self._by_name:
            self._by_name[name] = Caller(name)
        return self._by_name[name]

    def is_revoked(self, identity: Identity) -> bool:
        if identity.via_http or not self._credentials:
            return False
        return not self._credentials.identify(identity.authorization)

    def scope_credential(self, caller: Caller, credential: bytes) -> bytes:
        """Ties a request's credential to its device, so that a stolen one cannot reach the owner's prefix cache.

        Without tokens, any device can claim any name, so the credential is left as it is.
        """
        if not (credential and self._credentials):
            return credential
        return hashlib.sha256(caller.name.encode() + b"\0" + credential).digest()

    def forget_idle(self, now: float) -> None:
        self._by_name = {
            name: caller
            for name, caller in self._by_name.items()
            if caller.has_work or max(caller.busy_until, caller.preparing_share.used_until) > now - _FORGET_AFTER_S
        }


def unknown_token_refusal() -> Refusal:
    return Refusal("the token is unknown or revoked; get a new URL from `edgespec pair`", "UNAUTHENTICATED")
