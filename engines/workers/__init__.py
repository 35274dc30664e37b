"""The process that runs trials, and the ends of it that the driver holds."""
