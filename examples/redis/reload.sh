#!/bin/sh
# Gives the running server each setting of the redis.conf in this directory.
set -e
port=$(sed -n 's/^port //p' redis.conf)
grep '^[a-z]' redis.conf | while read -r key value; do
    redis-cli -e -p "$port" config set "$key" "$value"
done
