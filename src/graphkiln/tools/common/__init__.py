"""The file handling, measurement and comparison code that several tools share."""
