#!/bin/sh
# Starts nginx on the nginx.conf beside this script, filled in from the environment, which nginx
# cannot read by itself. Arguments go to nginx.
set -eu

: "${REPLICAS_NAME:?must be the DNS name of the replicas, in full}"
: "${REPLICA_PORT:=50051}"
: "${REPLICA_METRICS_PORT:=9464}"
: "${GRPC_BIND:=0.0.0.0:50051}"
: "${STATUS_BIND:=0.0.0.0:8404}"
# nginx does not read resolv.conf either, and wants brackets around an IPv6 address.
: "${NAMESERVER:=$(awk '$1 == "nameserver" { printf(($2 ~ /:/ ? "[%s] " : "%s "), $2) }' /etc/resolv.conf)}"

folder=$(mktemp -d)
sed -e "s|@REPLICAS_NAME@|$REPLICAS_NAME|" \
  -e "s|@REPLICA_PORT@|$REPLICA_PORT|" \
  -e "s|@REPLICA_METRICS_PORT@|$REPLICA_METRICS_PORT|" \
  -e "s|@GRPC_BIND@|$GRPC_BIND|" \
  -e "s|@STATUS_BIND@|$STATUS_BIND|" \
  -e "s|@NAMESERVER@|$NAMESERVER|" \
  "$(dirname "$0")/nginx.conf" >"$folder/nginx.conf"
# Under root the workers run as nobody, whose group's name differs between systems.
[ "$(id -u)" != 0 ] || echo "user nobody $(id -gn nobody);" >>"$folder/nginx.conf"
exec nginx -e stderr -p "$folder" -c nginx.conf "$@"
