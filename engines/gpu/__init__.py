"""This machine's GPUs, and which trial runs on which."""
