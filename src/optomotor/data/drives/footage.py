"""The frames of a drive, from a video or from image files. Only those that are asked for are kept."""

import dataclasses
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np
from PIL import Image

from optomotor.data.pictures import UnreadableImage, load_upright
from optomotor.data.videos import is_bare_stream, open_video, upright_pixels
from optomotor.errors import BadInput
from optomotor.machine import parallel_map

if TYPE_CHECKING:
    import av


class Footage(Protocol):
    def __len__(self) -> int: ...

    def frames(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Image.Image]:
        """Yield the frames with these numbers, which must be in increasing order, as upright RGB images."""


@dataclasses.dataclass(frozen=True)
class Stills:
    """Footage that has an image file for each frame."""

    files: Sequence[Path]

    def __len__(self) -> int:
        return len(self.files)

    def frames(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Image.Image]:
        return parallel_map(self._load_frame, numbers)

    def _load_frame(self, number: int) -> Image.Image:
        try:
            return load_upright(self.files[number])
        except UnreadableImage as reason:
            raise BadInput(f"{self.files[number]} cannot be read: {reason}.") from None


class Video:
    def __init__(self, path: Path) -> None:
        """Read the timestamps of the packets, without decoding any frame."""
        self.path = path
        try:
            with open_video(path) as (container, stream, rate):
                packets = [(p.pts, p.dts) for p in container.demux(stream) if p.size and not p.is_discard]
                tick = float(cast(Fraction, stream.time_base))
                is_avi = container.format.name == "avi"
                self.created: str | None = container.metadata.get("creation_time")
                self.guessed_rate = float(rate) if is_bare_stream(container) else None
        except UnreadableImage as reason:
            raise BadInput(f"{path} cannot be read: {reason}.") from None
        # The packets of an AVI file are stamped in the order of decoding. Those stamps show where frames were dropped,
        # but not which frame is which.
        stamps = [dts if is_avi else pts for pts, dts in packets]
        ordered = np.sort(np.array(stamps)) if stamps and None not in stamps else None
        self._stamps = None if is_avi else ordered
        self.times = np.arange(len(stamps)) / float(rate) if ordered is None else (ordered - ordered[0]) * tick

    def __len__(self) -> int:
        return len(self.times)

    @property
    def files(self) -> Sequence[Path]:
        return [self.path]

    def frames(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Image.Image]:
        wanted = [int(number) for number in reversed(numbers)]
        try:
            with open_video(self.path) as (container, stream, _):
                stream.thread_type = "AUTO"
                if self._stamps is not None and wanted and wanted[-1] > 1000:
                    # Seek to well before the first wanted frame, in place of decoding from the start.
                    container.seek(int(self._stamps[wanted[-1] - 300]), stream=stream)
                for count, frame in enumerate(container.decode(stream)):
                    while wanted and wanted[-1] <= self._frame_number(frame, count):
                        wanted.pop()
                        yield Image.fromarray(upright_pixels(frame))
                    if not wanted:
                        return
            if wanted:
                raise UnreadableImage(f"it ends before frame {wanted[-1]:,} of {len(self):,}")
        except UnreadableImage as reason:
            raise BadInput(f"{self.path} cannot be read: {reason}.") from None

    def _frame_number(self, frame: "av.VideoFrame", count: int) -> int:
        """A frame's position in the video, by its timestamp if it has one, or else by the `count` decoded so far."""
        return count if self._stamps is None or frame.pts is None else int(np.searchsorted(self._stamps, frame.pts))
