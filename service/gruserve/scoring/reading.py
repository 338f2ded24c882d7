"""A file's rows as a model takes them, in their order. The command and the page both read with this."""

from collections.abc import Iterator, Sequence

from gruserve.scoring.columns import InputColumns
from gruserve.scoring.lines import TextFile
from gruserve.scoring.scratch import Scratch
from gruserve.scoring.table import Reading, Record, Table
from gruserve.scoring.times import check_order, in_time_order


def open_table(file: TextFile, inputs: Sequence[InputColumns], reading: Reading) -> Table:
    kinds = [column.kind for column in inputs for _ in range(column.part.start, column.part.stop)]
    return Table(file, kinds, [name for column in inputs for name in column.names], reading)


def ordered_records(
    table: Table, inputs: Sequence[InputColumns], reading: Reading, scratch: Scratch
) -> Iterator[Record]:
    if reading.time:
        return in_time_order(table, table.records(), reading.dates, scratch)
    if not reading.file_order and any(column.axis is not None for column in inputs):
        check_order(table, scratch)
    return table.records()
