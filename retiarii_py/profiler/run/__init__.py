"""Follow the user's own training code, as if a GPU were present. `follow.py` puts the parts together."""
