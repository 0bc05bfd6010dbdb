#!/bin/bash
# Summaries of Reddit posts by SFT, a reward model and PPO, as in the N+ paper (Huang et al. 2024, arXiv 2403.17031).
# It has not run at full size. docs/results.md has the figure to expect.
# Unlike there, SFT learns the summary alone, and no post is cut to 512 tokens.
#
#     bash examples/recipes/tldr.sh
set -eu
: "${MODEL:=EleutherAI/pythia-1b-deduped}" "${OUT:=runs/tldr}" "${GPUS:=gpu}"
: "${DATA:=trl-lib/tldr}" "${PAIRS:=trl-lib/tldr-preference}" "${EVAL_DATA:=trl-lib/tldr::validation@0.15}"

torchrun --nproc-per-node "$GPUS" sft.py --model "$MODEL" --data "$DATA" --out "$OUT/sft" \
    --batch-size 128 --lr 3e-6 --schedule cosine --warmup-ratio 0 "$@"

torchrun --nproc-per-node "$GPUS" reward.py --model "$OUT/sft/model" --data "$PAIRS" --out "$OUT/reward" \
    --batch-size 64 --lr 3e-6 --schedule cosine --warmup-ratio 0 "$@"

# A million episodes. The clips, GAE and the four epochs are ppo.py's defaults, which are the paper's.
torchrun --nproc-per-node "$GPUS" ppo.py --model "$OUT/sft/model" --reward "$OUT/reward/model" --data "$DATA" --out "$OUT/ppo" \
    --batch-size 512 --max-steps 1953 --lr 3e-6 --kl-coef 0.05 --temperature 0.7 --max-new-tokens 53 --critic separate "$@"

torchrun --nproc-per-node "$GPUS" sample.py --model "$OUT/sft/model" "$OUT/ppo/model" --reference "$OUT/sft/model" \
    --reward "$OUT/reward/model" --data "$EVAL_DATA" --temperature 0 --max-new-tokens 53 --out "$OUT/compare"
