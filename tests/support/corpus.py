"""Datasets in which every token is another number, so that a test can tell what was read."""

import itertools
import random
import struct
from array import array


def write_dataset(prefix, first, documents=60, seed=0):
    """Its ids count up from `first`. Returns them."""
    draw = random.Random(seed)
    lengths = [draw.randint(1, 30) for _ in range(documents)]
    offsets = [2 * start for start in itertools.accumulate(lengths[:-1], initial=0)]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1)
    arrays = [array("i", lengths), array("q", offsets), array("q", range(documents + 1))]
    prefix.with_suffix(".idx").write_bytes(header + b"".join(each.tobytes() for each in arrays))
    ids = range(first, first + sum(lengths))
    prefix.with_suffix(".bin").write_bytes(array("H", ids).tobytes())
    return ids


def first_repeat_while_unread(samples, sources, start):
    """The first of the samples from `start` on that repeats a token of a source which has unread ones."""
    unread = [set(ids) for ids in sources]
    for index, sample in enumerate(samples):
        (left,) = [left for ids, left in zip(sources, unread, strict=True) if sample[0] in ids]
        for token in sample[:-1]:
            if index >= start and left and token not in left:
                return index
            left.discard(token)
    return None
