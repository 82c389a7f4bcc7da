"""Which layers, and which columns, an attack relies on."""
