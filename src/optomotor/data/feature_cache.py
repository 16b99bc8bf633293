"""The features that frozen layers gave for images, kept between runs in the cache folder."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from optomotor.machine import cache_folder

LARGEST_FILE_BYTES = 400_000_000
"""A file stops growing here, so that several fit under the limit of the whole cache."""


class FeatureCache:
    """One SQLite file for one network. It only saves time, so one that is damaged, locked or full is passed over."""

    def __init__(self, network_key: str) -> None:
        self._path = cache_folder() / f"features-{network_key}-cache"

    def read(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        """Give the flat float16 features of those keys that it has."""
        found = {}
        with self._connect() as database:
            for key in keys:
                if row := database.execute("SELECT features FROM images WHERE key = ?", (key,)).fetchone():
                    found[key] = np.frombuffer(row[0], np.float16)
        return found

    def write(self, features: Mapping[bytes, np.ndarray]) -> None:
        with self._connect() as database:
            if self._path.stat().st_size < LARGEST_FILE_BYTES:
                rows = ((key, np.asarray(each, np.float16).tobytes()) for key, each in features.items())
                database.executemany("INSERT OR REPLACE INTO images VALUES (?, ?)", rows)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(self._open()) as database, contextlib.suppress(OSError, sqlite3.Error), database:
            yield database

    def _open(self) -> sqlite3.Connection:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            database = sqlite3.connect(self._path, timeout=2)
            database.execute("CREATE TABLE IF NOT EXISTS images (key BLOB PRIMARY KEY, features BLOB)")
            return database
        except (OSError, sqlite3.OperationalError):
            pass
        except sqlite3.DatabaseError:  # The file is damaged, so the next write starts a new one.
            with contextlib.suppress(OSError):
                self._path.unlink()
        return sqlite3.connect(":memory:")


def digest(*arrays: np.ndarray) -> bytes:
    """Give a key that changes with any byte of the arrays."""
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.digest()[:16]
