"""Read files of weights into a module, without running anything in them."""
