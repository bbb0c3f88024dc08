"""From text to a trained model: token data, the one training loop, and its losses."""
