"""Learning an amplifier or a pedal from a dry and a processed recording."""
