"""The run directory, and all that a run writes into it."""
