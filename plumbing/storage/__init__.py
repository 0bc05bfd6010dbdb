"""What is on disk: checkpoints, the --out folder and its settings, and what a model's name points at."""
