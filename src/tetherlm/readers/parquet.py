"""Reads records from Parquet, a batch at a time."""

import datetime
import re
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING

from tetherlm.errors import InputError
from tetherlm.readers.records import LocatedRecords, json_value
from tetherlm.text import first_line

if TYPE_CHECKING:
    import pyarrow

_BATCH_BYTES = 2**22


def looks_like_parquet(head: bytes) -> bool:
    return bool(re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", head))


def parquet_records(file: IO[bytes], name: str, on_share_read: Callable[[float], None]) -> LocatedRecords:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        # Without these two settings a whole row group is held in memory, and a file may be one group.
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        metadata = parquet.metadata
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            size = min(1024, max(1, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            for batch in parquet.iter_batches(size, row_groups=[index], use_threads=False):
                for row in _rows(batch):
                    number += 1
                    location = f"{name}, row {number}"
                    yield location, json_value(row, location)
                on_share_read(number / max(number, metadata.num_rows, 1))
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{name} is a damaged or unfinished Parquet file ({first_line(error)}). "
            "Copy or download it again."
        ) from None
    if number != metadata.num_rows:
        raise InputError(
            f"{name} is damaged: it has {number} of its {metadata.num_rows} rows. Copy it again."
        )


def _rows(batch: "pyarrow.RecordBatch") -> Sequence[object]:
    try:
        return batch.to_pylist()
    except ValueError:  # Python's times stop at microseconds, and pyarrow needs pandas for finer ones.
        return [_with_times_as_text(row) for row in batch.to_struct_array()]


def _with_times_as_text(value: "pyarrow.Scalar") -> object:
    import pyarrow

    try:
        return value.as_py()
    except ValueError:
        if isinstance(value, pyarrow.StructScalar):
            return {name: _with_times_as_text(field) for name, field in value.items()}
        if isinstance(value, pyarrow.MapScalar):
            return [[_with_times_as_text(part) for part in pair.values()] for pair in value.values]
        if isinstance(value, pyarrow.ListScalar):
            return [_with_times_as_text(item) for item in value.values]
        if getattr(value.type, "unit", None) != "ns":
            raise
    nanoseconds = value.value % 1000
    time = pyarrow.scalar(value.value - nanoseconds, value.type).as_py()
    if isinstance(time, datetime.timedelta):
        return f"{time}{'' if time.microseconds else '.000000'}{nanoseconds:03}"
    return re.sub(r"\.\d{6}", rf"\g<0>{nanoseconds:03}", time.isoformat(timespec="microseconds"))
