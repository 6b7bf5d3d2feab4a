"""Records from Parquet, a batch at a time."""

import re
from collections.abc import Callable
from typing import IO

from tetherlm.errors import InputError
from tetherlm.readers.records import LocatedRecords, json_value
from tetherlm.text import first_line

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
                for row in batch.to_pylist():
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
