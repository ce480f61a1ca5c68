"""The Python functions behind the commands, one module per command."""
