"""Shows what a trained model's memories do with a text."""
