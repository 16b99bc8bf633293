"""Tiny environments whose right answers are known."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Probe(gym.Env):
    """Reward 1 on each step of a constant observation, until it ends after `length` steps."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, terminates=False):
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), self.info()

    def step(self, action):
        reward = self.reward(action)
        self.age += 1
        over = self.age >= self.length
        return self.observe(), reward, over and self.terminates, over and not self.terminates, self.info()

    def observe(self):
        return np.zeros(1, np.float32)

    def reward(self, action):
        return 1.0

    def info(self):
        return {}


class Cue(Probe):
    """Shows one of three cues, and pays 1 for the matching action, which is −1, 0 or 1."""

    observation_space = spaces.Discrete(3, start=5)
    action_space = spaces.Discrete(3, start=-1)

    def observe(self):
        self.cue = int(self.np_random.integers(3))
        return self.show(self.cue)

    def show(self, cue):
        return cue + 5

    def reward(self, action):
        assert self.action_space.contains(action)
        return float(self.matches(action))

    def matches(self, action):
        return action == self.cue - 1


class Nested(Cue):
    observation_space = spaces.Dict(
        noise=spaces.Box(-1, 1, (2, 2)),
        parts=spaces.Tuple((spaces.MultiBinary(2), spaces.Dict(cue=spaces.MultiDiscrete([2, 3], start=[1, -1])))),
    )

    def show(self, cue):
        noise = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return {"noise": noise, "parts": (np.ones(2, np.int8), {"cue": np.array([2, cue - 1])})}


class Picture(Cue):
    observation_space = spaces.Box(0, 255, (24, 30, 3), np.uint8)

    def show(self, cue):
        picture = np.zeros((24, 30, 3), np.uint8)
        picture[4:20, 10 * cue : 10 * cue + 8] = 255
        return picture


class TwoChoices(Cue):
    action_space = spaces.MultiDiscrete([3, 2], start=[-1, 4])

    def matches(self, action):
        return list(action) == [self.cue - 1, 4 + self.cue % 2]


class Switches(Cue):
    action_space = spaces.MultiBinary(2)

    def matches(self, action):
        return list(action) == [self.cue % 2, self.cue // 2]


class RawUnits(Cue):
    """Pascals beside micrometres, a valve from 100 to 300, and rewards in millions."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(100, 300, (1,))

    def show(self, cue):
        return np.array([101_325 + 50 * self.np_random.normal(), 1e-6 * cue])

    def reward(self, action):
        assert self.action_space.contains(action)
        return -1e6 * abs(action[0] - (140 + 60 * self.cue)) / 100


class Masked(Cue):
    """The best action is ruled out half of the time, and taking it then is an error."""

    def info(self):
        self.mask = np.array([1, 1, self.np_random.integers(2)], np.int8)
        return {"action_mask": self.mask}

    def reward(self, action):
        assert self.mask[action + 1]
        return float(action)


class Counter(Probe):
    """Shows its age in a buffer that it reuses, and lasts for 1 to 9 steps."""

    observation_space = spaces.Box(0, 100, (1,))

    def __init__(self):
        super().__init__(terminates=True)
        self.buffer = np.zeros(1, np.float32)

    def observe(self):
        if self.age == 0:
            self.length = self.np_random.integers(1, 10)
        self.buffer[0] = self.age
        return self.buffer


class Corridor(Probe):
    """The only reward is 40 steps to the right, too far for a random walk."""

    observation_space = spaces.Box(0, 40, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.place = self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place, self.age = max(self.place + (1 if action == 2 else -1), 0), self.age + 1
        return (
            np.array([self.place], np.float32),
            float(self.place == 40),
            self.place == 40,
            self.age >= 60,
            {},
        )


class Unseeded(Probe):
    def observe(self):
        return np.random.default_rng().uniform(-1, 1, 1).astype(np.float32)


class Chatty(Probe):
    def reset(self, **arguments):
        print("from Python")
        os.write(1, b"from C\n")
        return super().reset(**arguments)


class Robot(Cue):
    """There is only one."""

    connected = False

    def __init__(self):
        if Robot.connected:
            raise OSError("the port is busy")
        super().__init__()
        Robot.connected = True

    def close(self):
        Robot.connected = False


class Faulty(Probe):
    def __init__(self, fault, after):
        super().__init__()
        self.fault, self.left = fault, after

    def reward(self, action):
        self.left -= 1
        if self.left < 0 and self.fault == "raise":
            raise ZeroDivisionError("a bug")
        if self.left < 0 and self.fault == "exit":
            os._exit(7)
        return np.nan if self.left < 0 else 1.0


class Slow(Cue):
    """Leaves a file named after each process that steps it."""

    def reward(self, action):
        if self.age == 0:
            open(f"stepped-by-{os.getpid()}", "w").close()  # noqa: PTH123
        time.sleep(0.0003)
        return super().reward(action)


class Stripes(gym.Env):
    """Say whether the lines on a colour screen run across or down."""

    observation_space = gym.spaces.Box(0, 255, (24, 24, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.down = self.np_random.integers(2)
        lines = self.np_random.integers(25, 225, (12, 1, 1), np.uint8).repeat(2, 0).repeat(24, 1).repeat(3, 2)
        self.screen = lines.swapaxes(0, 1) if self.down else lines
        return self.screen, {}

    def step(self, action):
        return self.screen, float(action == self.down), True, False, {}
