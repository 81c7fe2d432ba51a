"""Reading frames, source and values without running any of the user's code."""
