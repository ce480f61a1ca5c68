"""The option declarations and output functions that several commands share."""
