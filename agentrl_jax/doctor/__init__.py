"""This package is `agentrl doctor`, which checks the library on this machine's devices."""
