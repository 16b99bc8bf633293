"""A Gymnasium environment as a task: how many copies can exist, and in which processes.

Nothing here imports JAX until copies are asked for, so workers start up while JAX is loading.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from optomotor.cluster import Cluster
from optomotor.errors import BadInput, RunFailed
from optomotor.machine import cores
from optomotor.processes import Worker
from optomotor.spaces import Observation, Spaces
from optomotor.worlds.bank import Bank
from optomotor.worlds.host import Host
from optomotor.worlds.interface import Actor, CannotRender, Film, Seeds
from optomotor.worlds.maps import map_of
from optomotor.worlds.patience import SINGLE_SECONDS, USUAL_SECONDS, Patience

if TYPE_CHECKING:
    from optomotor.worlds.hosted import HostedCopies

Make = Callable[[], gym.Env[Any, Any]]

HANDOVER_SECONDS = 150e-6
"""A process must be given this much work in each step to repay the messages to and from it."""
USUAL_COPIES = 16
MOST_FAR_WORKERS = 32
"""On a cluster, unless `processes` says more."""
ENDLESS_STEPS, ENDLESS_TABULAR_STEPS = 10_000, 1_000
"""Time limits for environments that declare none."""


class Simulator:
    compiled = False
    clips_rewards = False
    action_names: tuple[str, ...] = ()

    def __init__(
        self,
        name: str,
        env: gym.Env[Any, Any],
        make: Make | None,
        make_filmed: Make | None,
        patience: Patience,
        max_steps: int | None = None,
        processes: int | None = None,
        borrowed: bool = False,
        far: tuple[Cluster, Make] | None = None,
    ) -> None:
        """`env` is a first copy, left open if `borrowed`. Without a `make` that works, it is the only one.

        With `far`, copies are made and stepped on a cluster's workers alone.
        """
        self._borrowed, self._patience = borrowed, patience
        self.name, self._env, self._make_filmed = name, env, make_filmed
        self._own = Host(make)
        self._workers: list[Any] = []
        self._workers_proven = self._far = far is not None
        self._banks = itertools.count()
        self.spaces = _spaces(name, env, patience)
        self.map = map_of(env.unwrapped) if self.spaces.tabular else None
        declared = env.spec.max_episode_steps if env.spec else None
        endless = ENDLESS_TABULAR_STEPS if self.spaces.tabular else ENDLESS_STEPS
        self.max_steps = max_steps or declared or endless
        self.notes: dict[str, Any] = {} if declared and not max_steps else {"max_steps": self.max_steps}

        second = _another(make, env)
        self.single = second is None
        patience.usual = SINGLE_SECONDS if self.single else USUAL_SECONDS
        self._forced = processes is not None
        if far:
            if second is None:
                raise BadInput(f"--ray makes copies of {name} on other machines, and only one copy of it can exist.")
            second.close()
            self._workers = [
                far[0].worker(Host(far[1])) for _ in range(processes or min(far[0].cores, MOST_FAR_WORKERS))
            ]
        elif second is not None:
            with contextlib.closing(second):
                self._step_seconds = _time_step(name, second, patience)
            wanted = processes or min(cores(), self._processes_worth(USUAL_COPIES))
            with contextlib.suppress(Exception):  # A factory that cannot be pickled stays in this process.
                self._workers = [Worker(Host(make)) for _ in range(wanted - 1)]

    def copies(self, count: int) -> "HostedCopies":
        from optomotor.worlds.hosted import HostedCopies

        bank = next(self._banks)
        if self.single:
            self._own.banks[bank] = Bank([self._env], self.spaces, self.max_steps, 1)
            return HostedCopies(self.name, self.spaces, bank, [self._own], 1, self._patience)
        hosts = self._workers if self._far else [self._own, *self._workers]
        hosts = hosts[: count if self._forced or self._far else self._processes_worth(count)]
        try:
            copies = self._opened(hosts, bank, count)
        except RunFailed:
            if len(hosts) == 1 or self._workers_proven:
                raise
            # It needs something of this process, such as a registration, that a worker lacks.
            self._close_workers()
            return self.copies(count)
        self._workers_proven |= len(hosts) > 1
        return copies

    def film(self, actor: Actor, seeds: Seeds) -> Film:
        return Film(self._env.metadata.get("render_fps") or 30, self._scenes(actor, seeds))

    def close(self) -> None:
        self._patience.close()
        self._close_workers()
        if not self.single:
            self._own.close()
        if not self._borrowed:
            self._env.close()

    def _close_workers(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _processes_worth(self, count: int) -> int:
        return max(1, min(count, int(count * self._step_seconds / HANDOVER_SECONDS)))

    def _opened(self, hosts: list[Any], bank: int, count: int) -> "HostedCopies":
        from optomotor.worlds.hosted import HostedCopies

        copies = HostedCopies(self.name, self.spaces, bank, hosts, count, self._patience)
        copies.call("open", lambda own: (len(range(count)[own]), self.spaces, self.max_steps, count))
        return copies

    @contextlib.contextmanager
    def _filmed_copy(self) -> Iterator["HostedCopies"]:
        if self.single and self._env.render_mode == "rgb_array":
            yield self.copies(1)
            return
        if self.single or self._make_filmed is None:
            raise CannotRender(f"{self.name} was not made with render_mode='rgb_array'.")
        try:
            host: Any = Worker(Host(self._make_filmed))  # Where a graphics driver that aborts does no harm.
        except Exception:
            host = Host(self._make_filmed)
        with contextlib.closing(host):
            yield self._opened([host], 0, 1)

    def _scenes(self, actor: Actor, seeds: Seeds) -> Iterator[tuple[Observation, Any]]:
        noise = np.zeros((1, 1, self.spaces.actions.outputs), np.float32)
        with self._filmed_copy() as copy:
            copy.restart(seeds, playing=1)
            finished = False
            while not finished:
                yield tuple(part[0] for part in copy.observation), lambda: copy.call("render")[0]
                finished = copy.rollout(actor, noise).finished.item()


def _spaces(name: str, env: gym.Env[Any, Any], patience: Patience) -> Spaces:
    try:
        Spaces.of(env.observation_space, env.action_space)
        with patience():
            first = env.reset(seed=0)
        if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
            raise BadInput("reset must return (observation, info), as in Gymnasium.")
        spaces = Spaces.of(env.observation_space, env.action_space, first[1].get("action_mask") is not None)
        spaces.pack(first[0])
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
    except RunFailed as failure:
        raise RunFailed(f"{name} cannot be reset, as {failure}") from None
    except Exception as error:
        raise BadInput.caused_by(f"{name} cannot be reset", error) from error
    return spaces


def _another(make: Make | None, first: gym.Env[Any, Any]) -> gym.Env[Any, Any] | None:
    """A second copy, if one can exist: a robot or a licence may allow only the first."""
    try:
        second = make() if make else None
    except Exception:
        return None
    return None if second is None or second.unwrapped is first.unwrapped else second


def _time_step(name: str, env: gym.Env[Any, Any], patience: Patience) -> float:
    try:
        with patience():
            return _usual_step(env)
    except RunFailed as failure:
        raise RunFailed(f"{name} stopped in its first steps, as {failure}") from None


def _usual_step(env: gym.Env[Any, Any]) -> float:
    """The usual time of a step. It only decides where copies run, which changes no result."""
    times: list[float] = []
    with contextlib.suppress(Exception):  # Training meets the same fault, and reports it.
        _, info = env.reset(seed=0)
        while len(times) < 12 and sum(times) < 0.05:
            mask = info.get("action_mask") if isinstance(env.action_space, gym.spaces.Discrete) else None
            action = env.action_space.sample(None if mask is None else np.asarray(mask, np.int8))
            start = time.perf_counter()
            _, _, terminated, truncated, info = env.step(action)
            times.append(time.perf_counter() - start)
            if terminated or truncated:
                _, info = env.reset()
    return float(np.median(times)) if times else 0.0
