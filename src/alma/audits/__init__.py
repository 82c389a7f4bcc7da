"""Whole jobs, from a model and data to a run folder with a report."""

from alma.audits.audit import Audit, run_audit
from alma.audits.job import Job

__all__ = ["Audit", "Job", "run_audit"]
