"""Collect the rows of small CPU batches as bytes, to avoid creating tensors for each batch.

For a small batch, allocating a tensor takes several times as long as the kernel and the copy.

A *record* is the labels, weights, groups and scores of some rows, and each of these is a *field*.
"""

import ctypes
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_clfmetrics.batch import Batch, BatchLayout, BatchTensors
from torch_clfmetrics.kernels.spec import StagedWrite

EMPTY_FIELD = torch.empty(0, 0, dtype=torch.uint8, device="cpu")
"""The placeholder for the weights or the groups of stored rows that have none."""
# A batch whose `preds` take at least this many bytes is stored as tensors directly.
_MAX_BATCH_BYTES = 2**17


class FieldFormat(NamedTuple):
    """The dtype and the number of columns of a stored (rows, width) tensor."""

    dtype: torch.dtype
    width: int


RecordFormat = tuple[FieldFormat | None, ...]
"""The format of the labels, weights, groups and scores of some rows, or None for an absent one."""


class PendingRows:
    """Rows that have been appended to a `Store`, but are not yet tensors.

    Args:
        record_format: The format that all the rows have.
        capacity: The maximum size of all fields together, in bytes.

    Attributes:
        field_bytes: The contiguous bytes of each field of `record_format`.
        max_label_bytes: The size of the labels, which are the first field, at full capacity.
    """

    def __init__(self, record_format: RecordFormat, capacity: int) -> None:
        self.record_format = record_format
        self.field_bytes = [bytearray() for _ in record_format]
        bytes_per_row = [
            field_format.width * field_format.dtype.itemsize
            for field_format in record_format
            if field_format
        ]
        self.max_label_bytes = capacity // sum(bytes_per_row) * bytes_per_row[0]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.field_bytes))

    def to_tensors(self) -> list[Tensor]:
        """Return one tensor per field, without copying. No rows can be appended afterwards."""
        # Resizing `byte_array` would invalidate the tensor. The `memoryview` makes a resize raise.
        return [
            torch.frombuffer(memoryview(byte_array), dtype=field_format.dtype).view(
                -1, field_format.width
            )
            if field_format
            else EMPTY_FIELD
            for field_format, byte_array in zip(self.record_format, self.field_bytes, strict=True)
        ]


class RowCopier:
    """Appends batches of one layout to `PendingRows`.

    Args:
        layout: The flattened layout of the batches, for which `supports_layout` must return True.
        labels: The (rows, targets per row) tensor to which the kernel writes each batch's labels.
    """

    def __init__(self, layout: BatchLayout, labels: Tensor) -> None:
        self.labels, self._label_bytes = labels, labels.numpy().data
        self.label_byte_count = labels.nbytes
        field_formats: list[FieldFormat | None] = [FieldFormat(labels.dtype, labels.shape[1])]
        # For each input to copy: the index of its field, its index in `BatchTensors`, and a ctypes
        # array type of its size.
        self._copies: list[tuple[int, int, type[ctypes.Array[ctypes.c_char]]]] = []
        for input_name in ("weights", "groups", "preds"):
            field_format = _get_field_format(layout, input_name)
            if field_format is not None:
                byte_count = len(labels) * field_format.width * field_format.dtype.itemsize
                array_type = ctypes.c_char * byte_count
                self._copies.append(
                    (len(field_formats), Batch._fields.index(input_name), array_type)
                )
            field_formats.append(field_format)
        self.record_format: RecordFormat = tuple(field_formats)

    @staticmethod
    def supports_layout(layout: BatchLayout) -> bool:
        """Return whether `layout` is one small sample on the CPU, with contiguous stored inputs.

        `layout` must be flattened, so that its positions are the rows of the batch.
        """
        row_count, preds = layout.position_count, layout.preds
        is_small = row_count * preds.width * preds.dtype.itemsize < _MAX_BATCH_BYTES
        if not (layout.device.type == "cpu" and layout.sample_count == 1 and is_small):
            return False
        return all(
            (row_count == 1 or operand.position_stride == field_format.width)
            and (field_format.width == 1 or operand.column_stride == 1)
            for input_name, operand in layout.operands.items()
            if input_name != "target" and (field_format := _get_field_format(layout, input_name))
        )

    def stage_copy(
        self, transaction: list[StagedWrite], tensors: BatchTensors, pending: PendingRows
    ) -> None:
        """Stage appending a batch to `pending`, after the kernel launch that fills `labels`."""
        field_bytes = pending.field_bytes
        transaction.append(partial(field_bytes[0].extend, self._label_bytes))
        for field_index, tensor_index, array_type in self._copies:
            source = array_type.from_address(tensors[tensor_index].data_ptr())  # type: ignore[union-attr]
            transaction.append(partial(field_bytes[field_index].extend, source))


def allocate_label_memory() -> Tensor:
    """Return enough bytes for the labels of any small batch, which take less than its `preds`."""
    return torch.empty(_MAX_BATCH_BYTES, dtype=torch.uint8, device="cpu")


def _get_field_format(layout: BatchLayout, input_name: str) -> FieldFormat | None:
    """Return the format in which the input `input_name` is stored, or None if it is not stored."""
    if not layout.is_stored(input_name):
        return None
    return FieldFormat(getattr(layout, input_name).dtype, layout.get_stored_width(input_name))
