"""The frames of a video, upright."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optomotor.data.pictures import Unreadable

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv"})


class VideoFrame(NamedTuple):
    pixels: np.ndarray
    seconds: float
    rate: Fraction


def video_frames(path: Path) -> Iterator[VideoFrame]:
    import av

    if not path.is_file():
        raise Unreadable("there is no such file")
    try:
        with av.open(str(path.resolve())) as container:
            if not container.streams.video:
                raise Unreadable("it has no pictures")
            stream = container.streams.video[0]
            rate = stream.average_rate or stream.guessed_rate or Fraction(25)
            for number, frame in enumerate(container.decode(stream)):
                # A phone records sideways, and notes the turn.
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield VideoFrame(pixels, float(number / rate) if frame.time is None else frame.time, rate)
    except av.FFmpegError as error:
        raise Unreadable(f"it is not a whole video ({error.strerror})") from None
