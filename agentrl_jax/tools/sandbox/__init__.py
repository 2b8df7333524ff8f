"""Untrusted Python: `jail` walls a `worker` in, and `pool` keeps workers warm."""
