"""Records what a pipeline delivers and compares it with what is stored.

Nothing here imports the plan or the engine, so a mistake of theirs is not repeated in the check.
"""
