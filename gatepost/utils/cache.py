"""A bounded least-recently-used cache in which one owner cannot evict other owners' entries."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator


class _Partition[K, V]:
    """One owner's entries with their sizes, least recently used first."""

    __slots__ = ("entries", "owner", "size")

    def __init__(self, owner: Hashable) -> None:
        self.owner, self.size = owner, 0
        self.entries: OrderedDict[K, tuple[V, int]] = OrderedDict()


class BoundedCache[K: Hashable, V]:
    """Above `capacity`, evicts the least recently used entry of the owner whose entries are largest in total.

    Without owners and sizes, it is a plain LRU cache of `capacity` entries.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._by_key: dict[K, _Partition[K, V]] = {}
        self._by_owner: OrderedDict[Hashable, _Partition[K, V]] = OrderedDict()
        # Distinct sizes sum to at most `capacity`, so there are fewer than sqrt(2 * capacity) + 1 of them.
        self._by_size: dict[int, OrderedDict[_Partition[K, V], None]] = {}

    def __len__(self) -> int:
        return len(self._by_key)

    def __iter__(self) -> Iterator[tuple[Hashable, K, V]]:
        """Yield each entry's owner, key and value, least recently used owner first."""
        for owner, partition in self._by_owner.items():
            for key, (value, _) in partition.entries.items():
                yield owner, key, value

    def get(self, key: K) -> V | None:
        partition = self._by_key.get(key)
        if partition is None:
            return None
        if partition.size != self._size:  # a sole owner needs no reordering
            self._by_owner.move_to_end(partition.owner)
            self._by_size[partition.size].move_to_end(partition)
        partition.entries.move_to_end(key)
        return partition.entries[key][0]

    def put(self, key: K, value: V, *, owner: Hashable = None, size: int = 1) -> list[K]:
        """Return the evicted keys, which include `key` if `size` is more than `owner` can keep."""
        self.discard(key)
        if size > self._capacity:
            return [key]
        if (partition := self._by_owner.get(owner)) is None:
            partition = self._by_owner[owner] = _Partition(owner)
        self._by_owner.move_to_end(owner)
        self._by_key[key], partition.entries[key] = partition, (value, size)
        self._resize_partition(partition, size)
        evicted_keys = []
        while self._size > self._capacity:
            evicted_keys.append(self.evict_entry())
        return evicted_keys

    def evict_entry(self) -> K:
        largest_partition = next(iter(self._by_size[max(self._by_size)]))
        key = next(iter(largest_partition.entries))
        self.discard(key)
        return key

    def discard(self, key: K) -> None:
        if (partition := self._by_key.pop(key, None)) is not None:
            _, size = partition.entries.pop(key)
            self._resize_partition(partition, -size)
            if not partition.entries:
                del self._by_owner[partition.owner]

    def _resize_partition(self, partition: _Partition[K, V], size_change: int) -> None:
        if (bucket := self._by_size.get(partition.size)) is not None:
            bucket.pop(partition, None)  # a new partition is in no bucket yet
            if not bucket:
                del self._by_size[partition.size]
        partition.size += size_change
        self._size += size_change
        if partition.entries:
            self._by_size.setdefault(partition.size, OrderedDict())[partition] = None
