# OpenSSH, for SFTP only, by password or by key.
# shellcheck shell=bash disable=SC2154

sftp_install() {
  install_once openssh from_conda openssh
  sftp_bin=$installed/openssh/bin
}

sftp_configure() {
  local folder=$state/sftp type
  for type in ed25519 rsa; do "$sftp_bin/ssh-keygen" -q -t $type -N '' -f "$folder/host_$type"; done
  "$sftp_bin/ssh-keygen" -q -t ed25519 -N '' -f "$folder/key"
  "$sftp_bin/ssh-keygen" -q -t rsa -N test-passphrase -f "$folder/locked_key"
  cat "$folder/key.pub" "$folder/locked_key.pub" >"$folder/authorized_keys"
  echo "[127.0.0.1]:$(port sftp_port) $(cat "$folder/host_ed25519.pub")" >"$folder/known_hosts"
  openssl rand -hex 12 >"$folder/password"
  echo "tester:x:4242:4242::$folder:/bin/sh" >"$folder/passwd"
  echo "tester:$(openssl passwd -6 -in "$folder/password"):1::::::" >"$folder/shadow"
  cat >"$folder/sshd_config" <<EOF
ListenAddress 127.0.0.1:$(port sftp_port)
HostKey $folder/host_ed25519
HostKey $folder/host_rsa
AuthorizedKeysFile $folder/authorized_keys
PidFile none
StrictModes no
PerSourcePenalties no
MaxStartups 100
DisableForwarding yes
Subsystem sftp internal-sftp
ForceCommand internal-sftp
EOF
}

# Its one account exists only in a namespace of its own, so the machine's accounts are not touched.
sftp_start() {
  # shellcheck disable=SC2016
  launch sftp unshare --user --map-user=4242 --map-group=4242 --mount --keep-caps sh -c \
    'mount --bind "$0/passwd" /etc/passwd && mount --bind "$0/shadow" /etc/shadow && exec "$1" -D -e -f "$0/sshd_config"' \
    "$state/sftp" "$sftp_bin/sshd"
}

sftp_ready() { listening "$(port sftp_port)"; }

sftp_exports() { echo "export SFTP_URL=sftp://tester:$(cat "$state/sftp/password")@127.0.0.1:$(port sftp_port)"; }
