#!/bin/bash
# Less toxic continuations by PPO on a hate-speech classifier, after TRL's "Detoxifying a Language Model using PPO".
# It has not run at full size. docs/results.md has the figure to expect.
# The batch, learning rate and classifier are that script's. It has GPT-J or GPT-Neo with 20 layers frozen, prompts cut
# to 30 or 40 tokens, the label's logit for a reward, and 100 epochs on a rollout.
#
#     bash examples/recipes/detox.sh
set -eu
: "${MODEL:=EleutherAI/pythia-2.8b}" "${OUT:=runs/detox}" "${GPUS:=gpu}"
: "${DATA:=allenai/real-toxicity-prompts}" "${REWARD:=facebook/roberta-hate-speech-dynabench-r4-target:nothate}"

# A continuation is not meant to end, so there is no penalty for that.
torchrun --nproc-per-node "$GPUS" ppo.py --model "$MODEL" --data "$DATA" --map examples/recipes/rows.py:toxic_prompt \
    --reward "$REWARD" --reward-inputs completion --scale-scores --missing-eos-penalty 0 --out "$OUT" \
    --batch-size 16 --minibatches 4 --lr 2.94e-5 --schedule constant --kl-coef 0.2 --kl-target 6 \
    --temperature 1 --max-new-tokens 30 "$@"

python -m plumbing.plot "$OUT" --metrics eval/score eval/kl --out "$OUT/curves.png"
