"""Finds the accesses of an emulated kernel whose result would depend on which thread comes first."""

import numpy as np

ACCESS = np.dtype([(name, np.int64) for name in ("word", "thread", "block_barriers", "cluster_barriers", "value")])


class Accesses:
    """Of one memory, in which a kernel may write a word twice only with the same value."""

    def __init__(self):
        self.reads, self.writes = [np.zeros(0, ACCESS)], [np.zeros(0, ACCESS)]

    def note(self, places, threads, barriers, values=None):
        words = places[:, ::4] // 4
        fields = (words, threads[:, None], *barriers.T[..., None], -1 if values is None else values)
        records = np.rec.fromarrays([np.broadcast_to(field, words.shape).ravel() for field in fields], ACCESS)
        (self.reads if values is None else self.writes).append(records)

    def check(self, grid):
        writes, reads = np.sort(np.concatenate(self.writes), order="word"), np.concatenate(self.reads)
        repeated = np.diff(writes["word"]) == 0
        assert not np.diff(writes["value"])[repeated].any(), "two writes of a word differ"
        reads = reads[np.isin(reads["word"], writes["word"])]
        writes = writes[np.searchsorted(writes["word"], reads["word"])]

        def ordered(barriers, threads):
            return (reads["thread"] // threads == writes["thread"] // threads) & (reads[barriers] != writes[barriers])

        safe = ordered("block_barriers", grid.threads) | ordered("cluster_barriers", grid.threads * grid.cluster)
        assert (safe | (reads["thread"] == writes["thread"])).all(), "no barrier lies between a read and a write"
