"""Sound bounds on a small network's score, over a box of inputs."""
