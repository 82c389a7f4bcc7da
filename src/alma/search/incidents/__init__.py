"""Search whole incidents, through a sliding window and an alarm rule."""
