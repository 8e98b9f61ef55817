"""torch's operators that are short compositions of those that have rules."""
