"""Training of the shipped networks. Every module but ``prepare`` needs only Python 3.12, torch and numpy."""
