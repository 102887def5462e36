"""Turns the signals that ask a service to stop into items of a queue."""

import asyncio
import signal


def catch_stop_signals() -> asyncio.Queue[None]:
    """Returns a queue that gets one item for each SIGTERM or SIGINT. Call it on the main thread's event loop."""
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        try:
            loop.add_signal_handler(number, signals.put_nowait, None)
        except NotImplementedError:  # Windows
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(signals.put_nowait, None))
    return signals
