# PostgreSQL, with a password, and TLS for clients that ask for it.
# shellcheck shell=bash disable=SC2154

postgres_install() {
  postgres_bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | tail -n 1)
  if [ ! -x "$postgres_bin/initdb" ]; then
    install_once postgres from_conda postgresql
    postgres_bin=$installed/postgres/bin
  fi
  # It refuses to run as root. In a user namespace, root is an ordinary user who owns the same files.
  postgres_as=(env)
  [ "$(id -u)" != 0 ] || postgres_as=(unshare --user --map-user="$(id -u nobody)")
}

postgres_configure() {
  need_certificates
  echo test-password >"$state/postgres/password"
  "${postgres_as[@]}" "$postgres_bin/initdb" --pgdata "$state/postgres/data" --username tester --auth scram-sha-256 \
    --pwfile "$state/postgres/password" --encoding UTF8 --no-locale --no-sync >/dev/null
}

postgres_start() {
  rm -f "$state/postgres/data/postmaster.pid"
  launch postgres "${postgres_as[@]}" "$postgres_bin/postgres" -D "$state/postgres/data" -h 127.0.0.1 \
    -p "$(port postgres_port)" -k '' -c ssl=on -c "ssl_cert_file=$state/tls/server.pem" -c "ssl_key_file=$state/tls/server.key"
}

postgres_url() { echo "postgres://tester:test-password@127.0.0.1:$(port postgres_port)/postgres"; }

postgres_ready() { postgres_tool 'select 1'; }

postgres_exports() { echo "export POSTGRES_URL=$(postgres_url)"; }

# psql, with one statement.
postgres_tool() { "$postgres_bin/psql" "$(postgres_url)" --no-psqlrc --quiet --tuples-only --no-align --command "$1"; }
