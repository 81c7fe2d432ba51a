"""The one fence around private and version-dependent parts of IPython and ipykernel."""
