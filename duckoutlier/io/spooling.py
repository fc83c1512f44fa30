"""Arrow data that moves from memory to a temporary file once it is large.

The file has no name, so it disappears with the data or the process, however that ends.
"""

import itertools
import mmap
import tempfile
from collections.abc import Iterable

import pyarrow as pa

# Writing costs a fifth as much as parsing, so data that any machine can hold is not written.
MAX_MEMORY_BYTES = 1 << 28


def collect_batches(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """Return the batches as a table, which is memory-mapped past `MAX_MEMORY_BYTES`."""
    remaining, collected, byte_count = iter(batches), [], 0
    for batch in remaining:
        collected.append(batch)
        byte_count += batch.get_total_buffer_size()
        if byte_count > MAX_MEMORY_BYTES:
            return map_to_file(itertools.chain(collected, remaining), schema)
    return pa.Table.from_batches(collected, schema)


def map_to_file(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()


def map_column_to_file(column: pa.ChunkedArray) -> pa.ChunkedArray:
    table = pa.Table.from_arrays([column], ["column"])
    return map_to_file(table.to_batches(), table.schema)[0]
