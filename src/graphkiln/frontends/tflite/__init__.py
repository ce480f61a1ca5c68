"""The frontend for TensorFlow Lite (LiteRT) flatbuffers."""
