"""How long the operators of a log take on a GPU."""
