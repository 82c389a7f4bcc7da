"""An audit from its job to its summary, with its folder, its gate and its baseline."""
