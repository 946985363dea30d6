"""Takes every series under a path through a treatment, here or on a cluster, and resumes."""
