# Redis, with a password.
# shellcheck shell=bash disable=SC2154

redis_install() { install_once redis from_conda redis-server; }

redis_configure() { port redis_port >/dev/null; }

redis_start() {
  launch redis "$installed/redis/bin/redis-server" --bind 127.0.0.1 --port "$(port redis_port)" \
    --requirepass test-password --dir "$state/redis" --save ''
}

redis_ready() { listening "$(port redis_port)"; }

redis_exports() { echo "export REDIS_URL=redis://:test-password@127.0.0.1:$(port redis_port)"; }

redis_tool() { REDISCLI_AUTH=test-password "$installed/redis/bin/redis-cli" -p "$(port redis_port)" "$@"; }
