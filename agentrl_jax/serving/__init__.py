"""This package samples a saved policy's replies, for `load_policy` and `agentrl serve`."""
