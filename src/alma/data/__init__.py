"""The user's data, from files or from Python, as rows that are read when they are needed."""

from alma.data.data_options import DataOptions
from alma.data.samples import Samples
from alma.data.sources import open_samples
from alma.data.table.table import Table

__all__ = ["DataOptions", "Samples", "Table", "open_samples"]
