#!/bin/bash
# Any script on several machines. Before the time limit it saves its step and joins the queue again.
#
#     sbatch examples/slurm.sh dpo.py --model /shared/sft/model --data /shared/pairs.jsonl --out /shared/dpo
#
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --time=04:00:00
#SBATCH --requeue --open-mode=append
#SBATCH --signal=B:USR1@960

# The notice above must be long enough for a step, an evaluation and a save. Slurm signals this shell alone, and it
# signals this machine's ranks, which tell the others. Signalled itself, torchrun would kill them all after 30 s.
ranks_here() { grep -lszx "TORCHELASTIC_RUN_ID=$SLURM_JOB_ID" /proc/[0-9]*/environ | cut -d / -f 3; }
trap 'out_of_time=1; kill -TERM $(ranks_here)' USR1

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$first:${PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" "$@" &  # or the trap would wait
wait $!
status=$?

if [ -n "$out_of_time" ]; then
    wait  # the trap ended the first wait, while the run was still saving
    exec scontrol requeue "$SLURM_JOB_ID"  # --requeue only allows this: a job that reaches its limit just ends
fi
exit $status
