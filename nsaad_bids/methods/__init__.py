"""The detection methods, behind one interface."""
