"""Tests of our own verdict. A weak attack looks just like a robust model, so we look for one."""

from alma.checks.verdict import Examination, examine

__all__ = ["Examination", "examine"]
