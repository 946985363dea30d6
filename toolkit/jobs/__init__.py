"""Takes every series under a path through an operation, here or on a cluster, and resumes."""
