"""Search a model that has no gradient, by asking it."""
