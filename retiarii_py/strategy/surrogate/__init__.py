"""What the learning strategies model the trials with."""
