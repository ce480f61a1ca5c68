"""The .kiln file format that docs/format.md specifies: its schema, writer, reader and validation."""
