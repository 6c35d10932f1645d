"""A page outside the pools, and its form in a store: a header of numbers, and then the KV's raw bytes."""

import struct
from typing import NamedTuple

import numpy as np
import xxhash

_HEADER = struct.Struct("<16s3I4x")  # a hash of all the rest, then the digest, the length and the checksum
_HASH_BYTES = 16


class PageId(NamedTuple):
    """Which prefix a page ends, and for which layers."""

    group: int
    key: bytes


class SavedPage(NamedTuple):
    """One page of one cache group, in the prefill pool's layout."""

    data: np.ndarray  # uint8: each of its arrays in turn
    digest: int  # these two are from its stamp
    length: int
    checksum: int = 0  # from `bound_to`


def bound_to(page_id: PageId, checksum: int) -> int:
    """A checksum of contents that holds only under this id, so that a misplaced page fails it too."""
    return checksum ^ xxhash.xxh32_intdigest(page_id.key, seed=page_id.group)


def record_size(page_bytes: int) -> int:
    return _HEADER.size + page_bytes


def to_record(name: str, page: SavedPage) -> bytes:
    fields = page.digest, page.length, page.checksum
    header = _HEADER.pack(_hash(name, _HEADER.pack(b"", *fields), page.data), *fields)
    return header + page.data.data


def from_record(name: str, record: bytes, page_bytes: int) -> SavedPage | None:
    """None unless it is exactly what was written under this name."""
    if len(record) != record_size(page_bytes):
        return None
    written, *fields = _HEADER.unpack_from(record)
    data = np.frombuffer(record, np.uint8, offset=_HEADER.size)
    return SavedPage(data, *fields) if written == _hash(name, record[: _HEADER.size], data) else None


def _hash(name: str, header: bytes, data: np.ndarray) -> bytes:
    state = xxhash.xxh3_128(name.encode() + header[_HASH_BYTES:])
    state.update(data.data)
    return state.digest()
