"""How to make a tougher model."""
