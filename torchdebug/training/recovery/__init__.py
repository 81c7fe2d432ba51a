"""What a run does about a lack of memory: repeat one operator, protect the update, or run a step again."""
