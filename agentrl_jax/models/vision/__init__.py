"""This package holds the vision encoders, whose features replace a context's image tokens."""
