"""The JSON files that audio plug-ins load."""
