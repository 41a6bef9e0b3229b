"""The input dataset: its scans, participants and user-supplied masks. Nothing here writes a file."""
