"""From a raw scan to one that can be compared with controls."""
