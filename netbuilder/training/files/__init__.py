"""Checkpoints, and the kind of file that they share with exports."""
