"""Putting everything back as it was when a retry unit began, or saying what cannot be."""
