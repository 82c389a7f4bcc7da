"""The paper's experiments: every objective and distance at the same steps."""
