#!/usr/bin/env bash
# A job on several nodes that writes a checkpoint two minutes before its time is up, requeues
# itself, and goes on. Copy it, edit the resources and the command, and submit it with sbatch from
# a directory that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --gres-flags=enforce-binding
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id. --resume starts afresh when the directory holds no run.
run_dir=runs/$SLURM_JOB_ID
host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# As torchrun's --shutdown-timeout, which older versions refuse. It would kill the run after 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110

# The warning goes to torchrun on each node, which passes it on. This shell does not get it.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 1 --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$host:29400" --rdzv-id "$SLURM_JOB_ID" \
    -m platoon_like run train.py -c run.toml --run-dir "$run_dir" --resume
status=$?

if platoon-like status "$run_dir" --json | grep -q '"state": *"interrupted"'; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
