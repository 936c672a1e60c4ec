# RabbitMQ: one node, with a plain and a TLS listener.
# shellcheck shell=bash disable=SC2154

rabbitmq_install() { install_once rabbitmq-4.2 from_conda "rabbitmq-server=4.2"; }

rabbitmq_configure() {
  need_certificates
  echo '[].' >"$state/rabbitmq/plugins"
  cat >"$state/rabbitmq/rabbitmq.conf" <<EOF
listeners.tcp.1 = 127.0.0.1:$(port rabbitmq_port)
listeners.ssl.1 = 127.0.0.1:$(port rabbitmq_tls_port)
distribution.listener.interface = 127.0.0.1
default_user = tester
default_pass = test-password
ssl_options.cacertfile = $state/tls/ca.pem
ssl_options.certfile = $state/tls/server.pem
ssl_options.keyfile = $state/tls/server.key
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
max_message_size = 4194304
log.console = true
log.console.level = warning
EOF
  # So that a test need not wait a minute for a consumer timeout to be noticed.
  echo '[{rabbit, [{channel_tick_interval, 500}]}].' >"$state/rabbitmq/advanced.config"
}

rabbitmq_environment() {
  local folder=$state/rabbitmq
  rabbitmq_env=(
    env "PATH=$installed/rabbitmq-4.2/bin:$PATH" "HOME=$folder" LANG=C.UTF-8
    "RABBITMQ_MNESIA_BASE=$folder/data" "RABBITMQ_LOG_BASE=$folder/logs"
    "RABBITMQ_CONFIG_FILE=$folder/rabbitmq.conf" "RABBITMQ_ADVANCED_CONFIG_FILE=$folder/advanced.config"
    "RABBITMQ_ENABLED_PLUGINS_FILE=$folder/plugins" RABBITMQ_NODENAME=humpyard@localhost
    "RABBITMQ_DIST_PORT=$(port rabbitmq_dist_port)" "ERL_EPMD_PORT=$(port rabbitmq_epmd_port)" ERL_EPMD_ADDRESS=127.0.0.1
    "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false"
    "RABBITMQ_CTL_ERL_ARGS=-kernel inet_dist_use_interface {127,0,0,1}"
  )
}

# epmd is started by hand so that it is in the server's process group, and ends with it.
rabbitmq_start() {
  rabbitmq_environment
  launch rabbitmq "${rabbitmq_env[@]}" bash -c 'epmd & sleep 0.2; exec rabbitmq-server'
}

rabbitmq_ready() { listening "$(port rabbitmq_tls_port)" && listening "$(port rabbitmq_port)"; }

rabbitmq_exports() { echo "export AMQP_URL=amqp://tester:test-password@127.0.0.1:$(port rabbitmq_port)/%2f"; }

# `rabbitmqctl`, or with `peer`, the pika client driven by lines of JSON.
rabbitmq_tool() {
  if [ "$1" = peer ]; then exec "$here/python" "$here/peers/rabbitmq_peer.py" "${@:2}"; fi
  rabbitmq_environment
  exec "${rabbitmq_env[@]}" rabbitmqctl --quiet "$@"
}
