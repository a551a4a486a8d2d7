"""A cache whose entries live as long as the object from which they were computed."""

import weakref
from collections.abc import Callable, Hashable
from functools import wraps


def cache_per_object[Owner, *Arguments, Result](
    compute: Callable[[Owner, *Arguments], Result],
) -> Callable[[Owner, *Arguments], Result]:
    """Cache `compute(owner, *arguments)` by the identity of `owner` and the values of the hashable `arguments`.

    Hashing a model would visit every node. A result must not refer to `owner`, or neither is ever released.
    """
    results_by_owner_id: dict[int, dict[Hashable, Result]] = {}

    @wraps(compute)
    def get_result(owner: Owner, *arguments: *Arguments) -> Result:
        if id(owner) not in results_by_owner_id:
            results_by_owner_id[id(owner)] = {}
            weakref.finalize(owner, results_by_owner_id.pop, id(owner), None)
        results = results_by_owner_id[id(owner)]
        if arguments not in results:
            results[arguments] = compute(owner, *arguments)
        return results[arguments]

    return get_result
