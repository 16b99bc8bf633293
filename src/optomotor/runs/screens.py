"""The frame stack of a model that is given one screen at a time."""

import zlib
from collections import deque
from typing import Any

import numpy as np
from PIL import Image

from optomotor.spaces import Spaces

ATARI_SCREEN = (210, 160)


class FrameStack:
    def __init__(self, spaces: Spaces) -> None:
        self._leaf = spaces.leaves[0]
        self.clear()

    def clear(self) -> None:
        self._stack = np.zeros(self._leaf.shape, self._leaf.dtype)
        self._lately: deque[int] = deque(maxlen=60)

    def pushed(self, observation: Any) -> Any:
        """The stack with this screen on top. Anything else, such as a whole stack, passes through."""
        frame, shape = np.asarray(observation), self._leaf.shape[1:]
        if frame.shape[:2] == ATARI_SCREEN and frame.shape != shape and frame.dtype == np.uint8:
            frame = np.asarray(Image.fromarray(frame).convert("L").resize((shape[1], shape[0]), Image.Resampling.BOX))
        if frame.shape != shape:
            return observation
        self._stack = np.concatenate([self._stack[1:], frame[None].astype(self._stack.dtype)])
        return self._stack

    def is_waiting(self, stack: np.ndarray) -> bool:
        """A game that has only begun, or shows the same frames again, is waiting for FIRE."""
        mark = zlib.crc32(np.ascontiguousarray(stack).data)
        waiting = not self._lately or mark in self._lately
        if waiting:
            self._lately.clear()
        self._lately.append(mark)
        return waiting
