# Google's Pub/Sub emulator, from the Cloud SDK.
# shellcheck shell=bash disable=SC2154

# Found by the path of `gcloud`, which is not run: it would look for credentials.
pubsub_install() {
  pubsub_emulator=$(dirname "$(readlink -f "$(command -v gcloud)")")/../platform/pubsub-emulator/bin/cloud-pubsub-emulator
  [ -x "$pubsub_emulator" ] || die "install the Google Cloud SDK, then: gcloud components install pubsub-emulator"
  need_java
}

pubsub_configure() { port pubsub_port >/dev/null; }

pubsub_start() { launch pubsub "$pubsub_emulator" --host=127.0.0.1 "--port=$(port pubsub_port)"; }

pubsub_ready() { listening "$(port pubsub_port)"; }

pubsub_exports() { echo "export PUBSUB_EMULATOR_HOST=127.0.0.1:$(port pubsub_port)"; }

# Google's own Python client, driven by lines of JSON.
pubsub_tool() { PUBSUB_EMULATOR_HOST=127.0.0.1:$(port pubsub_port) exec "$here/python" "$here/peers/pubsub_peer.py"; }
