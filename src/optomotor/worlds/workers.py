"""Places where banks of environments live: this process, or a worker process.

Both take a call with `send` and give its result with `receive`, so work can be started in every
worker before this process does its own share. A worker imports no JAX, and ends when its pipe closes.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from typing import IO, Any, cast

import cloudpickle

from optomotor.errors import OptomotorError, RunFailed
from optomotor.worlds.bank import Bank

QUIET = {
    "OMP_NUM_THREADS": "1",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_VIDEODRIVER": "dummy",
}
"""A worker has one core, and no use for a window or a loudspeaker."""


class Host:
    """Holds banks by number, and makes their environments with `make`."""

    def __init__(self, make: Any) -> None:
        self._make = make
        self.banks: dict[int, Bank] = {}
        self._call: tuple[Any, ...] = ()

    def send(self, bank: int, method: str, *arguments: Any) -> None:
        self._call = (bank, method, *arguments)

    def receive(self) -> Any:
        bank, method, *arguments = self._call
        try:
            if method == "open":
                self.banks[bank] = Bank.made(self._make, *arguments)
                return None
            return getattr(self.banks[bank], method)(*arguments)
        except OptomotorError as error:
            raise RunFailed(str(error)) from error
        except Exception as error:
            raise RunFailed.caused_by(f"its {method} failed", error) from error

    def close(self) -> None:
        while self.banks:
            self.banks.popitem()[1].close()


class Worker:
    """A `Host` in another process."""

    def __init__(self, make: Any) -> None:
        recipe = cloudpickle.dumps(make)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as workers; workers.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**QUIET, **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the training loop, which still needs its workers.
        )
        self._calls, self._replies = (
            cast(IO[bytes], self._process.stdin),
            cast(IO[bytes], self._process.stdout),
        )
        self._unread = 0
        _write(self._calls, recipe)

    def send(self, bank: int, method: str, *arguments: Any) -> None:
        self._unread += 1
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it.
            _write(self._calls, (bank, method, *arguments))

    def receive(self) -> Any:
        reply = None
        try:
            while self._unread:  # More than one if another host failed before its turn came.
                reply, self._unread = pickle.load(self._replies), self._unread - 1
        except (EOFError, pickle.UnpicklingError):
            raise RunFailed(f"its process ended with status {self._process.wait()}") from None
        if isinstance(reply, RunFailed):
            raise reply
        return reply

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._calls.close()
        self._replies.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _write(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def serve() -> None:
    """A worker's whole life."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What an environment prints must not reach the pipe.
    recipe = pickle.load(calls)
    host = Host(lambda: pickle.loads(recipe)())
    with contextlib.suppress(EOFError, BrokenPipeError), contextlib.closing(host):
        while True:
            host.send(*pickle.load(calls))
            try:
                reply = host.receive()
            except RunFailed as failure:
                reply = failure
            _write(replies, reply)
    os._exit(0)
