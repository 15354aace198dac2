"""The calls behind the commands: training into a folder, using a finished run, and comparing cells."""
