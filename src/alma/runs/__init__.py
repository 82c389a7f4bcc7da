"""Whole jobs, from a model and data to a run folder with a report."""

from alma.runs.audit import Audit, run_audit
from alma.runs.job import Job

__all__ = ["Audit", "Job", "run_audit"]
