"""Generators and scorers for tasks that need no data."""

IGNORED = -100  # transformers' label for a token that is not scored
