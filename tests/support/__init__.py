"""What tests share: the tolerances, and inputs for the ops."""
