"""Turns the keys of a resolved config into the parts of the loop."""
