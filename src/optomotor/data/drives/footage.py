"""The frames of a drive, from a video or from image files. Only those that are asked for are kept."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from optomotor.data.pictures import Unreadable, upright
from optomotor.data.videos import opened_video, upright_pixels
from optomotor.errors import BadInput
from optomotor.machine import in_parallel


class Footage(Protocol):
    def __len__(self) -> int: ...

    def frames(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Image.Image]:
        """Upright RGB pictures, for numbers that rise."""


@dataclasses.dataclass(frozen=True)
class Stills:
    files: Sequence[Path]

    def __len__(self) -> int:
        return len(self.files)

    def frames(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Image.Image]:
        return in_parallel(self._frame, numbers)

    def _frame(self, number: int) -> Image.Image:
        try:
            return upright(self.files[number])
        except Unreadable as reason:
            raise BadInput(f"{self.files[number]} cannot be read: {reason}.") from None


class Video:
    def __init__(self, path: Path) -> None:
        """This reads the packets' times, and decodes nothing."""
        self.path = path
        try:
            with opened_video(path) as (container, stream, rate):
                stamps = [packet.pts for packet in container.demux(stream) if packet.size and not packet.is_discard]
                tick = float(stream.time_base)
        except Unreadable as reason:
            raise BadInput(f"{path} cannot be read: {reason}.") from None
        # A bare stream has no times, and the packets of an AVI file are stamped in the order of decoding.
        stamped = stamps and None not in stamps and path.suffix.lower() != ".avi"
        self._stamps = np.sort(stamps) if stamped else None
        self.times = np.arange(len(stamps)) / float(rate)
        if self._stamps is not None:
            self.times = (self._stamps - self._stamps[0]) * tick

    def __len__(self) -> int:
        return len(self.times)

    def frames(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Image.Image]:
        wanted = [int(number) for number in reversed(numbers)]
        try:
            with opened_video(self.path) as (container, stream, _):
                stream.thread_type = "AUTO"
                if self._stamps is not None and wanted and wanted[-1] > 1000:
                    container.seek(int(self._stamps[wanted[-1] - 300]), stream=stream)
                for count, frame in enumerate(container.decode(stream)):
                    while wanted and wanted[-1] <= self._number(frame, count):
                        wanted.pop()
                        yield Image.fromarray(upright_pixels(frame))
                    if not wanted:
                        return
            if wanted:
                raise Unreadable(f"it ends before frame {wanted[-1]:,} of {len(self):,}")
        except Unreadable as reason:
            raise BadInput(f"{self.path} cannot be read: {reason}.") from None

    def _number(self, frame: Any, count: int) -> int:
        return count if self._stamps is None or frame.pts is None else int(np.searchsorted(self._stamps, frame.pts))
