"""Less frequent garbage collection while a large model is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_GC_ALLOCATION_THRESHOLD = 200_000  # allocations between collections of the youngest generation


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Make garbage collection less frequent inside the `with` block by increasing its allocation threshold.

    The previous threshold is restored on exit. Use this around code that allocates objects for every tree node, since
    each collection would traverse those objects again.
    """
    previous_thresholds = gc.get_threshold()
    # Collection is off, or the threshold is already high.
    if not 0 < previous_thresholds[0] < _GC_ALLOCATION_THRESHOLD:
        yield
        return
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
