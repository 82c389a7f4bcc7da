"""Pages, the sentences of a terminal, and the next step."""
