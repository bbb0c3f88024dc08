"""Cuts a stream of documents into rows, packed so that nothing crosses a document border."""

from collections.abc import Iterator

import numpy as np
import torch

from memlayers.tasks import IGNORED
from memlayers.training.losses import Batch


class PackedRows:
    """Rows of `context` tokens. Which text a row holds depends on its number and the seed alone.

    So a run reads the same data however it is split over processes, and resumes from a number.
    """

    def __init__(self, ids: np.ndarray, end_id: int, context: int, seed: int = 0) -> None:
        self.ids, self.end_id, self.context, self.seed = ids, end_id, context, seed
        self.rows_per_epoch = len(ids) // context
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __call__(self, rows: range) -> Batch:
        """These rows of an endless series of epochs, each shuffled afresh."""
        starts = [self._shuffled(row) * self.context for row in rows]
        return self._pack(
            np.concatenate([self.ids[s : s + self.context] for s in starts]), len(rows)
        )

    def in_order(self, batch_size: int, process: int = 0, processes: int = 1) -> Iterator[Batch]:
        """One process's share of a single pass. All get equally many batches, of one shape."""
        length = batch_size * self.context
        for start in range(0, len(self.ids), length * processes):
            yield self._pack(self.ids[start + process * length :][:length], batch_size)

    def _shuffled(self, row: int) -> int:
        epoch, place = divmod(row, self.rows_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self.seed, epoch]).permutation(self.rows_per_epoch)
        return int(self._order[place])

    def _pack(self, tokens: np.ndarray, batch_size: int) -> Batch:
        length = batch_size * self.context
        ids = np.full(length, self.end_id, np.int64)
        ids[: len(tokens)] = tokens
        is_start = np.zeros(length + 1, bool)
        is_start[1 : len(tokens) + 1] = tokens == self.end_id
        is_start[:: self.context] = True
        labels = np.where(is_start[:-1], IGNORED, ids)
        labels[len(tokens) :] = IGNORED

        # Empty sequences round the count up to a power of two, so that few shapes ever occur.
        borders = np.flatnonzero(is_start)
        sequences = 1 << (max(len(borders) - 1, 2 * batch_size) - 1).bit_length()
        cu_seqlens = np.full(sequences + 1, length, np.int32)
        cu_seqlens[: len(borders)] = borders
        return {
            "input_ids": torch.from_numpy(ids).view(batch_size, -1),
            "labels": torch.from_numpy(labels).view(batch_size, -1),
            "cu_seqlens": torch.from_numpy(cu_seqlens),
        }
