"""Serializing sqltree's calls on one connection, and deferring the cleanup that garbage collection triggers."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class ConnectionGuard[T]:
    """A reentrant lock on a connection, and a queue of callbacks that release temporary relations.

    A finalizer can run at any allocation and in any thread, even while the caller fetches rows from the same
    connection. It therefore only appends to the queue. Each callback receives the engine, of type `T`, that next takes
    the lock.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_held = False
        self._pending_releases: deque[Callable[[T], object]] = deque()

    def release_after(self, owner: object, release: Callable[[T], object]) -> None:
        """Queue `release` when `owner` is garbage-collected. It must reference neither `owner` nor the connection."""
        weakref.finalize(owner, self._pending_releases.append, release)

    @contextmanager
    def acquire(self, engine: T) -> Iterator[None]:
        """Hold the lock inside the `with` block. The outermost block first calls the queued callbacks with `engine`."""
        with self._lock:
            if self._is_held:
                yield
                return
            try:
                self._is_held = True
                while self._pending_releases:
                    self._pending_releases.popleft()(engine)
                yield
            finally:
                self._is_held = False
