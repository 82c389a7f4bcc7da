"""The user's data, from files or from Python, as rows that are read when they are needed."""

from alma.data.reading import Reading
from alma.data.samples import Samples
from alma.data.sources import open_samples
from alma.data.table import Table

__all__ = ["Reading", "Samples", "Table", "open_samples"]
