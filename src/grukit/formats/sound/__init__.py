"""Audio files, and the options that make a model one of sound."""
