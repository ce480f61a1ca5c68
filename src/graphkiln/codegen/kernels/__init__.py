"""The code generators, one for each kind of kernel that the scheduler describes."""
