#!/usr/bin/env bash
# One task for each pipeline stage. SOURCE and OUT are URLs, or paths on a shared file system.
#   sbatch --array=0-15 examples/slurm-array.sh SOURCE OUT TP PP
#SBATCH --job-name=trtllm-export
#SBATCH --cpus-per-task=2
#SBATCH --mem=1G
#SBATCH --requeue
set -euo pipefail
source=$1 out=$2 tp=$3 pp=$4

first=$((SLURM_ARRAY_TASK_ID * tp))
exec trtllm-export convert "$source" -o "$out" --tp "$tp" --pp "$pp" --ranks "$first-$((first + tp - 1))" --json
