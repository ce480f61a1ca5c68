"""The frontends for MindSpore's two formats, MindIR and Lite's .ms, which share most operators."""
