"""The singular values and condition number of each layer."""
