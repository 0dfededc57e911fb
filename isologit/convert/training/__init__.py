"""Checkpoints from training code: reading them, and writing them back."""
