"""Readers of tasks and demonstrations."""
