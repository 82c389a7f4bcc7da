"""Defend a detector whose inputs are incidents. It is trained on their windows."""
