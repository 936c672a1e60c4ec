# Apache Kafka: one KRaft node, with a plain, a mutual-TLS and a password listener.
# shellcheck shell=bash disable=SC2154

kafka_install() {
  need_java
  install_once kafka-4.4.0 from_maven "$here/services.d/kafka.pom.xml"
  kafka_java=(java -cp "$installed/kafka-4.4.0/*" -XX:+UseSerialGC -Dorg.slf4j.simpleLogger.defaultLogLevel=warn)
}

kafka_configure() {
  need_certificates
  cat "$state/tls/server.key" "$state/tls/server.pem" >"$state/kafka/keystore.pem"
  local listeners
  listeners="PLAINTEXT://127.0.0.1:$(port kafka_port),SSL://127.0.0.1:$(port kafka_tls_port)"
  listeners+=",SASL_SSL://127.0.0.1:$(port kafka_sasl_port)"
  cat >"$state/kafka/server.properties" <<EOF
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:$(port kafka_controller_port)
controller.listener.names=CONTROLLER
listeners=$listeners,RELAYED://127.0.0.1:$(port kafka_relayed_port),CONTROLLER://127.0.0.1:$(port kafka_controller_port)
# A test that cuts connections runs a relay from the advertised port to the real one.
advertised.listeners=$listeners,RELAYED://127.0.0.1:$(port kafka_relay_port)
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL,RELAYED:PLAINTEXT,CONTROLLER:PLAINTEXT
log.dirs=$state/kafka/data
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
broker.session.timeout.ms=6000
log.cleaner.backoff.ms=500
ssl.keystore.type=PEM
ssl.keystore.location=$state/kafka/keystore.pem
ssl.truststore.type=PEM
ssl.truststore.location=$state/tls/ca.pem
listener.name.ssl.ssl.client.auth=required
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256
listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_tester="test-password";
listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
EOF
  "${kafka_java[@]}" kafka.tools.StorageTool format --cluster-id aHVtcHlhcmQtdGVzdC1pZA \
    --config "$state/kafka/server.properties" --add-scram 'SCRAM-SHA-256=[name=tester,password=test-password]' >/dev/null
}

kafka_start() { launch kafka "${kafka_java[@]}" -Xmx1g kafka.Kafka "$state/kafka/server.properties"; }

kafka_ready() { listening "$(port kafka_port)"; }

kafka_exports() { echo "export KAFKA_BROKERS=127.0.0.1:$(port kafka_port)"; }

# Apache's own Java client, driven by lines of JSON.
kafka_tool() { exec "${kafka_java[@]}" -XX:TieredStopAtLevel=1 "$here/peers/KafkaPeer.java" "$@"; }
