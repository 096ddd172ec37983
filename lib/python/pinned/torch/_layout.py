# SPDX-License-Identifier: MIT
"""Decides which bytes of a batch's tensors must be sent.

PyTorch sends whole storages, which keeps strides and aliases but may send a whole data set for
the sake of one row. Here only the ranges that the tensors cover are sent, with the same effect.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import torch

# A range begins at a multiple of this within its storage, which suits every dtype.
_ALIGNMENT = 16
# A range is sent with its gaps if it is at most _SMALL_BYTES long, or at most _GAPS_FACTOR times
# the size of its elements. Otherwise its tensors are compacted.
_SMALL_BYTES = 16 << 10
_GAPS_FACTOR = 4

# A tensor: the index of the piece that holds its bytes, then its dtype, offset, shape and strides.
# A class would take longer to pickle.
View = tuple[int, torch.dtype, int, tuple[int, ...], tuple[int, ...]]


@dataclasses.dataclass
class Piece:
    """`size` bytes at `address`, which `owner` keeps valid."""

    address: int
    size: int
    owner: object


@dataclasses.dataclass
class _Range:
    """Bytes of one storage, and the positions of the tensors that lie in them."""

    start: int
    end: int
    members: list[int]


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)


def _range_of(tensor: torch.Tensor, position: int) -> _Range:
    first = last = int(tensor.storage_offset())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return _Range(first * tensor.itemsize, (last + 1) * tensor.itemsize, [position])


def _overlaps_merge(ranges: list[_Range]) -> Iterator[_Range]:
    merged, *later = sorted(ranges, key=lambda each: each.start)
    for each in later:
        if each.start < merged.end:
            merged.end = max(merged.end, each.end)
            merged.members += each.members
        else:
            yield merged
            merged = each
    yield merged


class Layout:
    """Lists the `pieces` of memory to send, and for each tensor a view into one of them.

    `whole` maps the address of a storage to its size, for those that are already in a slot and so
    cost nothing to send in full.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], whole: dict[int, int]) -> None:
        self.pieces: list[Piece] = []
        self.views: dict[int, View] = {}
        storages: dict[int, list[_Range]] = collections.defaultdict(list)
        for position, tensor in enumerate(tensors):
            if tensor.numel():
                storages[tensor.untyped_storage().data_ptr()].append(_range_of(tensor, position))
            else:
                self._piece_add(0, 0, None)
                self._view_add(position, tensor, 0, tensor.stride())
        for address, ranges in storages.items():
            if address in whole:
                members = [each.members[0] for each in ranges]
                self._range_add(tensors, address, _Range(0, whole[address], members))
                continue
            for each in _overlaps_merge(ranges):
                if self._is_worth_sending(tensors, each):
                    self._range_add(tensors, address, each)
                else:
                    for position in each.members:
                        self._compacted_add(position, tensors[position])

    @staticmethod
    def _is_worth_sending(tensors: Sequence[torch.Tensor], covered: _Range) -> bool:
        size = covered.end - covered.start
        members = (_unexpanded(tensors[position]) for position in covered.members)
        return size <= _SMALL_BYTES or size <= _GAPS_FACTOR * sum(x.nbytes for x in members)

    def _range_add(self, tensors: Sequence[torch.Tensor], address: int, covered: _Range) -> None:
        start = covered.start - covered.start % _ALIGNMENT
        members = {position: tensors[position] for position in covered.members}
        self._piece_add(address + start, covered.end - start, members)
        for position, tensor in members.items():
            offset = int(tensor.storage_offset()) - start // tensor.itemsize
            self._view_add(position, tensor, offset, tensor.stride())

    def _compacted_add(self, position: int, tensor: torch.Tensor) -> None:
        dense = _unexpanded(tensor).clone()
        self._piece_add(dense.data_ptr(), dense.nbytes, dense)
        self._view_add(position, tensor, 0, dense.expand(tensor.shape).stride())

    def _piece_add(self, address: int, size: int, owner: object) -> None:
        self.pieces.append(Piece(address, size, owner))

    def _view_add(
        self, position: int, tensor: torch.Tensor, offset: int, strides: tuple[int, ...]
    ) -> None:
        piece = len(self.pieces) - 1
        self.views[position] = piece, tensor.dtype, offset, tuple(tensor.shape), strides
