"""One network that holds the weights of every candidate, and the modules that mix them."""
