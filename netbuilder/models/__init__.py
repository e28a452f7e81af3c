"""Ready-made nets."""
