"""Scores a model: perplexity on text, and the tasks of lm-evaluation-harness."""
