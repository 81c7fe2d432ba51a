"""Rolling a piece of the user's code back and running it again."""
