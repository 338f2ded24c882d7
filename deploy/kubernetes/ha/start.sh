#!/bin/sh
# start.sh sentinel, or start.sh store [OPTION...]: one of a primary, two replicas and three sentinels.
# SELF is this one's name. FIRST is the primary of the very first start, and SENTINELS lists the sentinels.
set -eu
: "${PORT:=6379}" "${SENTINEL_PORT:=26379}" "${BIND:=0.0.0.0}" "${DATA:=/data}" "${DOWN_AFTER_MS:=5000}"
role=$1
shift

ask() {
    for sentinel in $SENTINELS; do
        timeout 2 valkey-cli -e -h "$sentinel" -p "$SENTINEL_PORT" sentinel "$1" gruserve 2>/dev/null && return
    done
    true
}

if [ "$role" = sentinel ]; then
    # A sentinel keeps what it learns in this file.
    if [ ! -f "$DATA/sentinel.conf" ]; then
        primary=$(ask get-master-addr-by-name | head -n 1)
        cat > "$DATA/sentinel.conf" <<END
sentinel resolve-hostnames yes
sentinel announce-hostnames yes
sentinel announce-ip $SELF
sentinel monitor gruserve ${primary:-$FIRST} $PORT 2
sentinel down-after-milliseconds gruserve $DOWN_AFTER_MS
sentinel failover-timeout gruserve $((3 * DOWN_AFTER_MS))
sentinel parallel-syncs gruserve 2
END
    fi
    exec valkey-server "$DATA/sentinel.conf" --sentinel --bind "$BIND" --port "$SENTINEL_PORT" --dir "$DATA" --protected-mode no
fi

# A primary that has lost its volume would empty its replicas, so it waits until it has been replaced.
until primary=$(ask get-master-addr-by-name | head -n 1) && [ -n "$primary" ] &&
    { [ "$primary" != "$SELF" ] || [ -d "$DATA/appendonlydir" ] || [ -z "$(ask replicas)" ]; }; do
    sleep 0.2
done
[ "$primary" = "$SELF" ] || set -- "$@" --replicaof "$primary" "$PORT"
exec valkey-server "$@" --bind "$BIND" --port "$PORT" --dir "$DATA" --replica-announce-ip "$SELF" --repl-diskless-sync-delay 0
