#!/bin/bash
# Small tasks for a CPU: the errands game, an agent that takes notes, and reasoning-gym's chain_sum.
# docs/results.md has the figures.
#
#     bash examples/recipes/agents.sh errands
#     bash examples/recipes/agents.sh notes
#     bash examples/recipes/agents.sh sums
set -eu
: "${MODEL:=HuggingFaceTB/SmolLM2-135M-Instruct}" "${OUT:=runs/$1}"
if [ "$1" = errands ]; then
    python -m examples.errands --out "$OUT"
    task=(--environment examples/errands.py:Errands --system-prompt "Answer with one word."
        --max-new-tokens 96 --max-turn-tokens 8)
elif [ "$1" = notes ]; then
    python -m examples.note_taker --out "$OUT"
    task=(--agent examples/note_taker.py:play --max-new-tokens 16 --max-length 256)
else
    python -m examples.reasoning_tasks --task chain_sum --config '{"max_terms": 2, "max_digits": 2}' --out "$OUT"
    task=(--reward examples/reasoning_tasks.py:score --system-prompt "Answer with one number." --max-new-tokens 24)
fi

for seed in 0 1; do
    python grpo.py --model "$MODEL" --data "$OUT/train.jsonl" --eval-fraction 0 "${task[@]}" --seed $seed \
        --max-steps 12 --batch-size 32 --group-size 8 --lr 4e-5 --schedule constant --kl-coef 0 --temperature 1 \
        --missing-eos-penalty 0.1 --out "$OUT/seed-$seed" "${@:2}"
done

python sample.py --model "$MODEL" "$OUT"/seed-{0,1}/model --data "$OUT/held_out.jsonl" "${task[@]}" \
    --temperature 0 --solved-at 1 --out "$OUT/compare"
