"""Recording operations, and running them again in backward in place of storing their results."""
