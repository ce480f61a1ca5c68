"""The loop IR: typed expression DAGs over loop variables, the loop nests around them, and their transforms."""
