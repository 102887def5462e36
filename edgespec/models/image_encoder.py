"""Encodes images a slice of time at a time, so that whatever else needs the cores gets them in between.

One tile takes as long as tens of steps, and llama.cpp computes it in one call. So that call runs on a thread of its
own, which is held up between two ops whenever its slice is over. The caller waits meanwhile. The two threads therefore
take turns, and never compete for the cores.
"""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from edgespec.core.images import HeldImage, Pixels
from edgespec.core.sampling import Floats


class TileEncoder(Protocol):
    on_progress: Callable[[], None]

    def encode(self, pixels: Pixels, first_tile: int) -> Iterator[Floats]: ...


class SlicedEncoder:
    """Implements `ImageEncoder`."""

    def __init__(self, tile_encoder: TileEncoder) -> None:
        self._tile_encoder = tile_encoder
        tile_encoder.on_progress = self._pause_if_due
        self._wanted: HeldImage | None = None
        self._slice_ends_at = 0.0
        self._slice_begun = threading.Semaphore(0)
        self._slice_ended = threading.Semaphore(0)
        threading.Thread(target=self._encode_forever, name="encoder", daemon=True).start()

    def work_on(self, image: HeldImage, seconds: float) -> None:
        self._wanted = image
        self._slice_ends_at = time.monotonic() + seconds
        self._slice_begun.release()
        self._slice_ended.acquire()

    def _encode_forever(self) -> None:
        while True:
            self._slice_begun.acquire()
            image = self._wanted
            assert image
            try:
                self._encode_while_wanted(image)
            except Exception as error:
                image.failure = error
            self._slice_ended.release()

    def _encode_while_wanted(self, image: HeldImage) -> None:
        """If another image is wanted, this one is set aside at the end of a tile, and keeps the tiles that are done."""
        assert image.pixels is not None
        for tile in self._tile_encoder.encode(image.pixels, len(image.tiles)):
            image.tiles.append(tile)
            if self._wanted is not image:
                return
        image.embeddings = np.concatenate(image.tiles)
        image.pixels = None
        image.tiles = []

    def _pause_if_due(self) -> None:
        if time.monotonic() >= self._slice_ends_at:
            self._slice_ended.release()
            self._slice_begun.acquire()
