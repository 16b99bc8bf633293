"""What the reader of a layout returns, before the motion in the frames is measured."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optomotor.data.drives.camera import Calibration
from optomotor.data.drives.footage import Stills, Video
from optomotor.data.drives.telemetry import Telemetry


class ControlLog(NamedTuple):
    """What the human did at each frame, in the recording's own units and signs. It is NaN where that is not known."""

    steering: np.ndarray
    throttle: np.ndarray
    speed: np.ndarray | None = None
    """In metres a second."""


class Recording(NamedTuple):
    footage: Stills | Video
    times: np.ndarray | None
    """The time of each frame on the telemetry's clock. It is None for image files in our own layout."""
    telemetry: Telemetry | None
    calibration: Calibration = Calibration()
    calibrated_width: float | None = None
    """The width of the frames that the calibration is for. Copies of a dataset often have smaller ones."""
    notes: Sequence[str] = ()
    guessed_fps: float | None = None
    """The frame rate that was assumed for footage without timestamps."""
    track_began: float | None = None
    """The Unix time at which the GPS track begins. `video_created` is a Unix time too."""
    video_created: float | None = None
    controls: ControlLog | None = None
    usual_height_m: float = 1.3
    """The height of the camera on such a vehicle, for when nothing gives or measures it."""
