"""Timings of ops, layers, models and decoding, beside the peers that are installed."""
