"""Whole jobs, from a model and data to a run folder with a report."""
