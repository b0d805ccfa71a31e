#!/bin/sh
# The trees of depth 4 to 6 in docs/results.md. Start it again to go on: finished runs are skipped.
#
#   sh scripts/tree_runs.sh OUT
#
# WORKERS sets the number of processes, 1 by default. For the table: oversquash report OUT
set -eu
out=${1:?give a folder for the runs}

sweep() {
    oversquash sweep tree --schedule cosine --learning-rate 0.01 --eval-every 50 "$@" \
        --out "$out" --workers "${WORKERS:-1}" --threads 1 --quiet
}

# Every run has 12,500 steps: an epoch has half as many at depth 4 as at the others.
for budget in 4:1000 5:500 6:500; do
    set -- --depth "${budget%:*}" --max-epochs "${budget#*:}"
    sweep "$@" --grid type=gcn,gat,ggnn,gin
    sweep "$@" --type gcn --fa
done
