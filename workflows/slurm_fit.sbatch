#!/bin/bash
# A fit that outlasts Slurm's time limit: shortly before it, the job stops, requeues itself and later resumes.
#
#   sbatch slurm_fit.sbatch INPUT MODEL.zarr --model fa -k 16 [other flags of `scalable-fa fit`]
#
# `scalable-fa` must be on the PATH. Progress is kept in MODEL.zarr.checkpoint, or in $CHECKPOINT, on a disk that
# all nodes see. It is removed when the fit has converged, and kept after any other end.
# For more than one node, add --cluster slurm.yaml.
#
#SBATCH --job-name=scalable-fa
#SBATCH --time=04:00:00
#SBATCH --cpus-per-task=2
#SBATCH --mem=6G
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -u

input=${1:?give the input, the model to write, and the flags of scalable-fa fit}
model=${2:?give the model to write}
shift 2
checkpoint=${CHECKPOINT:-${model%/}.checkpoint}
restarts=${SLURM_RESTART_COUNT:-0}
most_restarts=${MOST_RESTARTS:-20}

# A --checkpoint among the flags overrides ours, and --help ends well without a fit.
previous=
for flag in "$@"; do
  [[ $previous == --checkpoint ]] && checkpoint=$flag
  [[ $flag == --checkpoint=* ]] && checkpoint=${flag#*=}
  [[ $flag == --help ]] && exec scalable-fa fit --help
  previous=$flag
done

# The folder may hold other files too. A checkpoint's own are its lock, and archives that begin with an outline.
remove_checkpoint() {
  for file in "$checkpoint"/*.npz; do
    # Without its identity the rest could not be resumed from, so that goes last.
    if [[ $file != */identity.npz ]] && head -c 64 -- "$file" | grep -qaF outline.npy; then
      rm -- "$file"
    fi
  done
  rm -f -- "$checkpoint/identity.npz"
  [[ -s $checkpoint/lock ]] || rm -f -- "$checkpoint/lock"
  rmdir --ignore-fail-on-non-empty -- "$checkpoint"
}

# An earlier attempt that got as far as a checkpoint found the output free, so a model there now is its own.
if ((restarts > 0)) && [[ -d $checkpoint ]]; then
  set -- "$@" --overwrite
fi

# In the background, because bash runs a trap only between commands.
scalable-fa fit "$input" --output "$model" --checkpoint "$checkpoint" "$@" &
fit=$!
out_of_time=false
trap 'out_of_time=true; kill -TERM "$fit"' USR1
# On scancel or preemption Slurm signals the fit itself, and decides about requeueing. Just let the fit finish saving.
trap : TERM

while kill -0 "$fit" 2>/dev/null; do wait "$fit"; done
wait "$fit"
status=$?

if ((status == 0)); then
  remove_checkpoint
elif ((status == 3)); then
  echo "Not converged. To go on from $checkpoint, submit the job again with --overwrite and a larger --max-iter." >&2
elif $out_of_time && ((status == 143)); then
  if ((restarts < most_restarts)); then
    echo "Out of time: requeueing, to resume from $checkpoint."
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Out of time after $restarts restarts. Submit the job again to resume from $checkpoint." >&2
  fi
fi
exit "$status"
