#!/bin/sh
# The long runs behind docs/results.md. Start it again to go on: finished runs are skipped.
#
#   sh scripts/paper_runs.sh DATA OUT [gin] [nostruct] [sage] [qm9] [trees]
#
# DATA holds the folders ENZYMES and NCI1, each with its fold file, and QM9's in qm9-rebuilt.
# WORKERS sets the number of processes, 2 by default. For the tables: oversquash report OUT
set -eu
data=${1:?give the folder of the data} out=${2:?give a folder for the runs}
shift 2

sweep() {
    oversquash sweep "$@" --out "$out" --workers "${WORKERS:-2}" --threads 1 --quiet
}

# Each TU run is one point of Errica et al.'s grid. Its three seeds stand for the three final
# runs, so that every fold has a figure after a third of the time.
gin() {
    for seed in 0 1 2; do
        set -- --model gin --width 64 --grid fa=false,true --seed $seed
        sweep tu --data "$data/ENZYMES" "$@" --pooling sum --batch-size 32 --epochs 300
        sweep tu --data "$data/NCI1" "$@" --pooling mean --batch-size 128 --epochs 200
    done
}

nostruct() {
    set -- --model nostruct --epochs 1000 --seeds 0 1 2
    sweep tu --data "$data/ENZYMES" "$@" --batch-size 32
    sweep tu --data "$data/NCI1" "$@" --batch-size 128 --grid logit-relu=true,false
}

sage() {
    for seed in 0 1 2; do
        set -- --model sage --width 64 --grid fa=false,true --seed $seed
        sweep tu --data "$data/ENZYMES" "$@" --aggregation max --epochs 150
        sweep tu --data "$data/NCI1" "$@" --aggregation sum --epochs 200
    done
}

# The arms differ in FA alone: both divide by the size, and both have the same batches.
qm9() {
    for seed in 1 2; do
        sweep qm9 --data "$data/qm9-rebuilt" --preset paper --target U0 --divide-by-size \
            --batch-nodes 2500 --epochs 20 --schedule cosine --grid fa=false,true --seed $seed
    done
}

# A run has 12,500 steps, since an epoch has half as many at depth 4. The last have 37,500.
trees() {
    for budget in 4:1000 5:500 6:500 4:3000; do
        set -- --depth "${budget%:*}" --max-epochs "${budget#*:}" --eval-every 50 \
            --schedule cosine --shuffle permutations
        sweep tree "$@" --learning-rate 0.01 --type gcn
        [ "$budget" = 4:3000 ] || sweep tree "$@" --learning-rate 0.01 --type gcn --fa
        sweep tree "$@" --learning-rate 0.003 --grid type=gat,ggnn
        sweep tree "$@" --learning-rate 0.001 --type gin
    done
}

for part in ${*:-gin nostruct sage qm9 trees}; do
    case $part in
    gin | nostruct | sage | qm9 | trees) $part ;;
    *) echo "$0: there is no part $part" >&2 && exit 2 ;;
    esac
done
