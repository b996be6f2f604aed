#!/bin/bash
#SBATCH --job-name=ring
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --mem=500M
#SBATCH --time=5
#SBATCH --output=ring-%j.log

set -e
mpicc -o ring ring.c
mpirun ./ring "$1"
