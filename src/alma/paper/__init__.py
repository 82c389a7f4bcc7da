"""The ALMA paper: its objectives, conditioning, comparison and models."""
