"""A parser for Universal Binary JSON (ubjson.org), the default format of XGBoost's model files."""

from io import BytesIO
from typing import Any

import numpy as np

_NUMBER_DTYPES = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def parse_ubjson(content: bytes) -> Any:
    """Return the value in `content` as dicts, lists and scalars. Raise ValueError if it is invalid."""
    stream = BytesIO(content)
    return _read_value(stream, stream.read(1))


def _read_value(stream: BytesIO, marker: bytes) -> Any:
    """Read the value whose type `marker` has just been read from `stream`."""
    if marker in _CONSTANTS:
        return _CONSTANTS[marker]
    if marker == b"S":
        return _read_string(stream, stream.read(1))
    if marker == b"[":
        return _read_array(stream)
    if marker == b"{":
        items = {}
        while (marker := stream.read(1)) != b"}":
            key = _read_string(stream, marker)
            items[key] = _read_value(stream, stream.read(1))
        return items
    return _read_numbers(stream, marker, 1)[0]


def _read_array(stream: BytesIO) -> list[Any]:
    """Read an array, which starts with a number type and a length, with a length alone, or with its first item."""
    marker = stream.read(1)
    if marker == b"$":
        item_marker, _length_prefix = stream.read(1), stream.read(1)
        return _read_numbers(stream, item_marker, _read_length(stream, stream.read(1)))
    if marker == b"#":
        return [_read_value(stream, stream.read(1)) for _ in range(_read_length(stream, stream.read(1)))]
    items = []
    while marker != b"]":
        items.append(_read_value(stream, marker))
        marker = stream.read(1)
    return items


def _read_string(stream: BytesIO, length_marker: bytes) -> str:
    return stream.read(_read_length(stream, length_marker)).decode()


def _read_length(stream: BytesIO, marker: bytes) -> int:
    [length] = _read_numbers(stream, marker, 1)
    if not isinstance(length, int) or length < 0:
        raise ValueError(f"{length} is not a length")
    return length


def _read_numbers(stream: BytesIO, marker: bytes, count: int) -> list[Any]:
    if marker not in _NUMBER_DTYPES:
        raise ValueError(f"there is no UBJSON value at byte {stream.tell()}")
    dtype = np.dtype(_NUMBER_DTYPES[marker])
    return list(np.frombuffer(stream.read(count * dtype.itemsize), dtype, count).tolist())
