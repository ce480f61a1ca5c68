"""The on-disk cache of compiled programs. Any entry may be deleted at any time."""
