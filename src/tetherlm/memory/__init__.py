"""What a job costs in bytes, and the plan that keeps it within its budget."""
