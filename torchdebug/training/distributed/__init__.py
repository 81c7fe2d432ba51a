"""Retrying together, and failing together, under torch.distributed."""
