"""What people look at and run: the report, the watch, the timer, the check and the magics."""
