"""Run folders, and files that survive a crash."""
