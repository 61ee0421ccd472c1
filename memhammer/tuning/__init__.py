"""The search for the best tiles, the estimate that ranks them, and the file of winners."""
