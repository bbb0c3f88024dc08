"""Trains a small teacher, and sets the paper's method beside the exact start and the controls."""
