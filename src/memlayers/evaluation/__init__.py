"""Scores a model: perplexity, associative-recall hits, needles, and lm-eval's tasks."""
