"""The frontend for MindIR, the output of `mindspore.export`: a protocol buffer of functions that call each other."""
