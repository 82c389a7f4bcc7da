"""Arrays, tensors and datasets."""
