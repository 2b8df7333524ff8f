"""This package lets an agent learn in text, which later prompts show, and not in its weights."""
