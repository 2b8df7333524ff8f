"""This package holds the critics that are models of their own, apart from the policy."""
