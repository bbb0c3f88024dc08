import numpy as np
import torch

from memlayers.training.batches import PackedRows

END = 0


def test_borders_fall_at_documents_and_rows_and_no_label_crosses_one():
    rows = PackedRows(np.array([5, 6, END, 7, 8, 9, 4, END, 3, END], np.uint16), END, context=4)
    (batch,) = rows.in_order(batch_size=3)
    assert batch["input_ids"].tolist() == [[5, 6, END, 7], [8, 9, 4, END], [3, END, END, END]]
    assert batch["labels"].tolist() == [
        [-100, 6, END, -100],
        [-100, 9, 4, END],
        [-100, END, -100, -100],
    ]
    assert batch["cu_seqlens"].tolist() == [0, 3, 4, 8, 10, 12, 12, 12, 12]


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    def first_tokens(numbers, seed=0):
        return PackedRows(np.arange(1, 83), END, 4, seed)(numbers)["input_ids"][:, 0].tolist()

    first, second = first_tokens(range(20)), first_tokens(range(20, 40))
    assert sorted(first) == sorted(second) == list(range(1, 81, 4))
    assert first != second
    assert first != first_tokens(range(20), seed=1)
    assert first_tokens(range(18, 23)) == first[18:] + second[:3]


def test_processes_share_one_pass_in_equally_many_batches():
    rows = PackedRows(np.arange(1, 28), END, context=4)
    shares = [list(rows.in_order(2, process, 3)) for process in range(3)]
    assert [len(share) for share in shares] == [2, 2, 2]
    labels = torch.cat([batch["labels"] for share in shares for batch in share])
    assert sorted(labels[labels > 0].tolist()) == [t for t in range(1, 28) if t % 4 != 1]
