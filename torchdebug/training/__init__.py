"""Watching a training run, and carrying it through running out of memory."""
