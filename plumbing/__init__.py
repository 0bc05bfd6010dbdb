"""What has one right answer whatever the algorithm. docs/fork.md says where to go for a given change.

Each part imports only those before it:

    console    what the user reads
    disk       atomic writes and JSONL
    redaction  secrets out of flags and errors
    flags      their types, and reading them
    launch/    a process's start and end
    chat/      messages to tokens
    data/      files to examples
    storage/   checkpoints, the --out folder, and what a model's name points at
    models/    a name to a checked model on its device
    sampling/  prompts to sampled tokens
    trackers   metrics to wandb and MLflow
    plot       metrics to a picture
    runs/      a training run from start to end
    rewards/   text to scores
    export/    a model to a plain folder
    loader     a script's tokenizer, data, models and export
    rollouts/  prompts to scored episodes
    compare/   sample.py's folder
"""
