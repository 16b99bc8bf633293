"""Frames from a camera or a network stream, which come at their own pace and may never end."""

import contextlib
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING

from optomotor.data.pictures import UnreadableImage
from optomotor.data.videos import VideoFrame, upright_pixels

if TYPE_CHECKING:
    from av.container import InputContainer

CAMERA = re.compile(r"webcam(?::(.+))?|(/dev/video\d+)")
STREAM = re.compile(r"(rtsps?|rtmps?|https?|tcp|udp|srt)://.+", re.IGNORECASE)
PROTOCOLS = "rtsp,rtsps,rtp,rtmp,rtmps,http,https,tls,tcp,udp,srt,crypto"
"""What a stream may refer to. `file` is not among them, so a playlist cannot name this machine's files."""
TIMEOUT_SECONDS = 10.0
BACKLOG_FRAMES = 4
"""The frames that may wait for a slow model. A live source's older ones are dropped, so answers stay current."""


def is_live(name: str) -> bool:
    return bool(CAMERA.fullmatch(name) or STREAM.fullmatch(name))


def without_secrets(name: str) -> str:
    """A camera's URL often holds its password or a token, which must not reach a log or a table."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", name) if STREAM.fullmatch(name) else name


@contextlib.contextmanager
def ending_normally(is_live_now: Callable[[], bool]) -> Iterator[list[BaseException]]:
    """A live source only ends by being stopped, so what was written of it must be kept.

    This holds back Ctrl-C or the closing of a generator, in the list that it gives. Raise it once the files are closed.
    """
    stops: list[BaseException] = []
    try:
        yield stops
    except (KeyboardInterrupt, GeneratorExit) as stop:
        if not is_live_now():
            raise
        stops.append(stop)


def live_frames(name: str) -> Iterator[tuple[int, VideoFrame]]:
    """Yield each frame that there is time for, with its number. A recording that is served over HTTP loses none."""
    waiting: queue.Queue[tuple[int, VideoFrame] | Exception | None] = queue.Queue(BACKLOG_FRAMES)
    stopped = threading.Event()

    def offer(item: tuple[int, VideoFrame] | Exception | None, drop_oldest: bool) -> None:
        while not stopped.is_set():
            if drop_oldest and waiting.full():
                with contextlib.suppress(queue.Empty):
                    waiting.get_nowait()
            with contextlib.suppress(queue.Full):
                waiting.put(item, timeout=0.1)
                break

    def receive() -> None:
        try:
            with _open_source(name) as container:
                start = time.perf_counter()
                rate = container.streams.video[0].average_rate or Fraction(25)
                is_recording = bool(container.duration)
                for number, frame in enumerate(container.decode(video=0)):
                    seconds = frame.time if is_recording else time.perf_counter() - start
                    offer((number, VideoFrame(upright_pixels(frame), seconds, rate)), drop_oldest=not is_recording)
                    if stopped.is_set():
                        break
            offer(None, drop_oldest=False)
        except Exception as error:
            offer(error, drop_oldest=False)

    receiver = threading.Thread(target=receive, daemon=True)
    receiver.start()
    try:
        while (item := waiting.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        stopped.set()
        receiver.join(1)


@contextlib.contextmanager
def _open_source(name: str) -> Iterator["InputContainer"]:
    import av

    if camera := CAMERA.fullmatch(name):
        address, driver, options = _locate_camera(camera[1] or camera[2] or "0")
    else:
        address, driver, options = name, None, {"protocol_whitelist": PROTOCOLS}
    try:
        with av.open(address, format=driver, options=options, timeout=TIMEOUT_SECONDS) as container:
            if not container.streams.video:
                raise UnreadableImage("it has no pictures")
            yield container
    except av.FFmpegError as error:
        raise UnreadableImage(f"it gives no video ({error.strerror})") from None


def _locate_camera(which: str) -> tuple[str, str, dict[str, str]]:
    """Give FFmpeg's address, driver and options for a camera's number or name."""
    if sys.platform == "darwin":
        return which, "avfoundation", {"framerate": "30"}
    if sys.platform == "win32":
        if which.isdecimal():
            raise UnreadableImage('on Windows a camera goes by its name, as in "webcam:Integrated Camera"')
        return f"video={which}", "dshow", {}
    return f"/dev/video{which}" if which.isdecimal() else which, "v4l2", {}
