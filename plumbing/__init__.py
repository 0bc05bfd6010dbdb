"""What has one right answer whatever the algorithm: files, templates, loading, sampling, checkpoints, logs."""
