"""The frontend for MindSpore Lite's .ms format: a flatbuffer of tensors and nodes, with channels-last images."""
