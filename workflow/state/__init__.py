"""What is known of runs, steps and jobs, and the facts that change it."""
