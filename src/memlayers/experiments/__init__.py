"""Experiments: each trains or computes, and leaves figures and a plot."""
