"""The jitted sampler, and the host loop that plays episodes with it."""
