"""How `callboard serve` runs the tasks that use threads in a child process, away from the server's GIL."""
