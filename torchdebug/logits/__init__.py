"""Cross-entropy over a large vocabulary in little memory, with the bits of torch's own."""
