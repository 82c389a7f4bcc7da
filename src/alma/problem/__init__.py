"""Problem = Model + Goal + Threat, and the scores that it gives."""
