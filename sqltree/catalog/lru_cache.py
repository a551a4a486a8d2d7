"""A bounded cache, for loaded models and their compiled SQL."""

from collections.abc import Callable, Hashable
from typing import Any


class LRUCache:
    """A cache that evicts its least recently used entry when it holds more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._value_by_key: dict[Hashable, Any] = {}  # least recently used first

    def get_or_compute[T](self, key: Hashable, compute_value: Callable[[], T]) -> T:
        """Return the value stored for `key`, calling `compute_value` and storing its result if there is none."""
        cached_value: T = self._value_by_key.pop(key) if key in self._value_by_key else compute_value()
        self._value_by_key[key] = cached_value
        if len(self._value_by_key) > self._capacity:
            del self._value_by_key[next(iter(self._value_by_key))]
        return cached_value
