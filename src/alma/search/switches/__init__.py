"""Find a model's branches within reach, and search their far sides."""
