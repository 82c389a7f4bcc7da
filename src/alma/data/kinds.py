"""Tell the kind of a finished run's data from what its summary stores."""

from collections.abc import Sequence

from alma.data.array.line_plots import Arrays
from alma.data.image.picture_panels import Pictures
from alma.data.kind import Kind
from alma.data.sound.players import Sounds
from alma.data.table.changed_columns import Rows, Windows
from alma.data.table.scaled_column import Column


def kind_of_data(
    pictures: bool,
    shape: Sequence[int] = (),
    sample_rate: int | None = None,
    columns: Sequence[Column] = (),
    column_axis: int | None = None,
) -> Kind:
    if pictures:
        return Pictures()
    if sample_rate:
        return Sounds(column_axis, sample_rate=sample_rate)
    if columns and len(shape) == 1:
        return Rows(columns)
    if columns:
        return Windows(column_axis, columns)
    return Arrays(column_axis)
