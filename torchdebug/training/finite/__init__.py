"""`--check-finite`: stopping a run at its first NaN or infinity, and saying where that began.

A healthy step only notes how each loss was computed (`recording`), and reads one number before its update and
one after it. When the first is not finite the weights are still those that the step saw. So the loss can be
computed again from the notes, under the tracer (`repeating`), without running the user's loop a second time.
"""
