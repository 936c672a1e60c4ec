# Apache Pulsar, standalone, with a plain and a TLS listener. It checks a token if it is given one.
# shellcheck shell=bash disable=SC2154

pulsar_is_elsewhere() { [ -n "${PULSAR_URL:-}" ] && [ "$PULSAR_URL" != "${HUMPYARD_OWN_PULSAR:-}" ]; }

pulsar_install() {
  need_java
  install_once pulsar-5.0.1 from_maven "$here/services.d/pulsar.pom.xml"
  pulsar_java=(java -cp "$installed/pulsar-5.0.1/*" -XX:+UseSerialGC --enable-native-access=ALL-UNNAMED -Djava.net.preferIPv4Stack=true)
  local package
  for package in java.io java.lang java.net java.nio java.util java.util.zip jdk.internal.misc sun.net sun.nio.ch; do
    pulsar_java+=(--add-opens "java.base/$package=ALL-UNNAMED")
  done
  pulsar_java+=(--add-opens java.management/sun.management=ALL-UNNAMED -Dorg.slf4j.simpleLogger.defaultLogLevel=error)
}

pulsar_configure() {
  need_certificates
  local secret claims
  secret=$(openssl rand -hex 32)
  printf %s "$secret" >"$state/pulsar/secret"
  encode() { basenc --base64url --wrap 0 | tr -d =; }
  claims=$(printf '{"alg":"HS256"}' | encode).$(printf '{"sub":"tester"}' | encode)
  echo "$claims.$(printf %s "$claims" | openssl dgst -sha256 -hmac "$secret" -binary | encode)" >"$state/pulsar/token"
  cat >"$state/pulsar/standalone.conf" <<EOF
clusterName=standalone
bindAddress=127.0.0.1
advertisedAddress=127.0.0.1
brokerServicePort=$(port pulsar_port)
brokerServicePortTls=$(port pulsar_tls_port)
webServicePort=$(port pulsar_admin_port)
tlsCertificateFilePath=$state/tls/server.pem
tlsKeyFilePath=$state/tls/server.key
authenticationEnabled=true
authenticationProviders=org.apache.pulsar.broker.authentication.AuthenticationProviderToken
tokenSecretKey=file://$state/pulsar/secret
anonymousUserRole=anonymous
managedLedgerDefaultEnsembleSize=1
managedLedgerDefaultWriteQuorum=1
managedLedgerDefaultAckQuorum=1
loadManagerClassName=org.apache.pulsar.broker.loadbalance.NoopLoadManager
loadBalancerEnabled=false
webSocketServiceEnabled=false
delayedDeliveryTickTimeMillis=100
isDelayedDeliveryDeliverAtTimeStrict=true
activeConsumerFailoverDelayTimeMillis=0
# The bookie reads the same file.
allowLoopback=true
listeningInterface=lo
journalPreAllocSizeMB=1
dbStorage_writeCacheMaxSizeMb=32
dbStorage_readAheadCacheMaxSizeMb=32
diskUsageThreshold=0.999
diskUsageWarnThreshold=0.998
EOF
}

pulsar_start() {
  launch pulsar env --chdir "$state/pulsar" "${pulsar_java[@]}" -Xmx1g org.apache.pulsar.PulsarStandaloneStarter \
    --config standalone.conf --no-functions-worker --no-stream-storage --advertised-address 127.0.0.1 \
    --bookkeeper-port "$(port pulsar_bookie_port)"
}

pulsar_ready() {
  curl --silent --fail --noproxy '*' "http://127.0.0.1:$(port pulsar_admin_port)/admin/v2/namespaces/public/default"
}

pulsar_exports() {
  echo "export PULSAR_URL=pulsar://127.0.0.1:$(port pulsar_port) HUMPYARD_OWN_PULSAR=pulsar://127.0.0.1:$(port pulsar_port)"
  echo "export PULSAR_ADMIN_URL=http://127.0.0.1:$(port pulsar_admin_port)"
  echo "export PULSAR_TLS_URL=pulsar+ssl://127.0.0.1:$(port pulsar_tls_port) PULSAR_CA=$state/tls/ca.pem"
  echo "export PULSAR_TOKEN=$(cat "$state/pulsar/token")"
}

# Apache's own Java client, driven by lines of JSON.
pulsar_tool() { exec "${pulsar_java[@]}" -XX:TieredStopAtLevel=1 "$here/peers/PulsarPeer.java" "$@"; }
