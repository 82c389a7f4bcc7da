"""Turn what the user names into a model, and data that fits it."""
