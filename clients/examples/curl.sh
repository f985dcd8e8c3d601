#!/bin/sh
# The service from curl:  sh curl.sh [URL]
set -eu
url=${1:-http://127.0.0.1:8000}

# call METHOD PATH [curl's options]. The token goes by stdin, where `ps` can't show it.
call() {
    method=$1 path=$2
    shift 2
    printf 'Authorization: Bearer %s\n' "${HOTLOOP_TOKEN:-none}" |
        curl --silent --show-error --fail-with-body --write-out '\n' --header @- \
            --header 'Content-Type: application/json' --request "$method" "$url$path" "$@"
}

# A loss and its gradients. The server keeps nothing.
call POST /v1/embedding/grad --data '{
    "center": [[1, 0], [0, 1]], "context": [[0, 2], [4, 0]],
    "center_ids": [0], "context_ids": [0], "labels": [1]}'

model=/v1/models/curl-example
call PUT $model --data '{
    "kind": "sac", "obs_dim": 3, "action_dim": 1,
    "hidden": [16, 16], "batch_size": 8, "buffer_size": 64}'
call POST $model/transitions --data '{
    "obs": [1, 0, 0], "action": [0.5], "reward": -1, "next_obs": [0.9, 0.1, 0], "terminated": false}'

# With a key, a request is safe to repeat: these two make three updates, not six.
key=$(date +%s)-$$
call POST $model/update --header "Idempotency-Key: $key" --data '{"steps": 3}'
call POST $model/update --header "Idempotency-Key: $key" --data '{"steps": 3}'

call POST $model/act --data '{"obs": [1, 0, 0], "deterministic": true}'
call GET $model
call DELETE $model
