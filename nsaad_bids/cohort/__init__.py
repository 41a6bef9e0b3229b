"""The cohort: each scan's consensus rating and final mask, and the tables and maps made from them."""
