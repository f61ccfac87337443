#!/bin/bash
# From a directory that has train.py and with-tiercache.sh: sbatch train.sbatch
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail

# A local disk. Without the job's number in the name, the next job finds the data still there.
export TIERCACHE_DIR="/local/$USER/tiercache"
export TIERCACHE_RAM_LIMIT=32GiB
export TIERCACHE_DISK_LIMIT=1TiB
export TIERCACHE_JOB="$SLURM_JOB_NAME-$SLURM_JOB_ID"
HEAD_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export HEAD_NODE

# The job's nodes read from each other before the store, under a secret that lasts as long as the job.
TIERCACHE_PEERS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed 's/$/:9478/' | paste -sd,)
TIERCACHE_PEER_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export TIERCACHE_PEERS TIERCACHE_PEER_SECRET TIERCACHE_PEER_LISTEN=:9478

# Each node warms what its own eight ranks read in their first 500 steps. Give it the loader's batch size and seed.
srun ./with-tiercache.sh bash -c '
    first=$((SLURM_NODEID * 8))
    tiercache warm s3://bucket/imagenet/train/ --format imagefolder --best-effort \
        --batch-size 256 --seed 0 --steps 500 --world-size $((SLURM_NNODES * 8)) --ranks "$first-$((first + 7))"
    torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --nproc-per-node 8 \
        --master-addr "$HEAD_NODE" --master-port 29500 train.py
'
