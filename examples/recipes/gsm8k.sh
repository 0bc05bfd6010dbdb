#!/bin/bash
# GRPO on GSM8K's word problems, with the settings of DeepSeekMath (Shao et al. 2024, arXiv 2402.03300, section 4.2).
# It has not run at full size. docs/results.md has the figure to expect.
# It needs math-verify. The temperature and the constant learning rate are our choices.
#
#     bash examples/recipes/gsm8k.sh
set -eu
: "${MODEL:=deepseek-ai/deepseek-math-7b-instruct}" "${OUT:=runs/gsm8k}" "${GPUS:=gpu}"
: "${DATA:=openai/gsm8k:main:train}" "${EVAL_DATA:=openai/gsm8k:main:test}" "${NEW_TOKENS:=1024}"
task=(--map examples/recipes/rows.py:ask_for_steps --reward examples/math_checker.py:correct
    --max-new-tokens "$NEW_TOKENS" --max-length $((NEW_TOKENS + 512)))

torchrun --nproc-per-node "$GPUS" grpo.py --model "$MODEL" --data "$DATA" "${task[@]}" --out "$OUT/grpo" \
    --batch-size 1024 --group-size 64 --lr 1e-6 --schedule constant --kl-coef 0.04 --temperature 1 \
    --loss-average response --missing-eos-penalty 0 --activation-checkpointing "$@"

torchrun --nproc-per-node "$GPUS" sample.py --model "$MODEL" "$OUT/grpo/model" --data "$EVAL_DATA" "${task[@]}" \
    --temperature 0 --out "$OUT/compare"
