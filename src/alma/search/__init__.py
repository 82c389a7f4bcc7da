"""How to spend a budget of steps on a Problem."""
