"""The debug shell, typed namespaces and post-mortems."""
