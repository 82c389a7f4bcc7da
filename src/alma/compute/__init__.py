"""Fit work to the machine: batch sizes, memory layout, precision and workers."""
