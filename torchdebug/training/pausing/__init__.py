"""Stopping a run before an update, so that the user can look inside it, change something and go on.

A run pauses only there because torch's state belongs to the thread: in forward, later code would run under
autocast and a checkpoint scope, and in backward with gradients off. Before the update the weights are also
still those that the step's calls saw, so those calls can be made again.
"""
