"""Finding the plan with the least recomputation under a memory limit."""
