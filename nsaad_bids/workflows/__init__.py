"""The analysis levels, and the nipype graphs that run them. No algorithm lives here."""
