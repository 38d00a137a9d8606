#!/usr/bin/env bash
# A one-node Slurm, with accounting and an SSH login, for the tests marked `slurm`.
#
#   setup-slurm.sh         install what is absent, and start what is not running
#   setup-slurm.sh down    stop it
#
# Its files are in SLURM_TEST_DIR. It has disposable keys, and listens only on 127.0.0.1, on five ports
# from SLURM_TEST_PORT. The daemons need root. To use the cluster manually, source the `env` file there.
set -euo pipefail
D=${SLURM_TEST_DIR:-/var/tmp/artisan-dagster-slurm}
P=${SLURM_TEST_PORT:-16817}
PACKAGES=(slurmctld slurmd slurmdbd slurm-client munge mariadb-server openssh-server openssh-client
  hmmer mmseqs2-examples)

if [ "$(id -u)" != 0 ]; then
  exec sudo SLURM_TEST_DIR="$D" SLURM_TEST_PORT="$P" bash "$0" "$@"
fi
LOGIN=${SUDO_USER:-root}
export SLURM_CONF=$D/slurm.conf PATH=$PATH:/usr/sbin

wait_for() {
  for _ in $(seq 300); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done
  echo "Timed out waiting for: $*. The logs are in $D/log." >&2
  return 1
}
# After a reboot a pid file may name some other process, so the name is checked too.
running() { [ -s "$D/$1.pid" ] && grep -qsP "^\d+ \($1\) [^Z]" "/proc/$(cat "$D/$1.pid")/stat"; }
stopped() { ! grep -qsP '^\d+ \(.*\) [^Z]' "/proc/$1/stat"; }
node_is_up() { sinfo -h -o %T | grep -qxE 'idle|mixed|allocated'; }
no_jobs() { [ -z "$(squeue -h)" ]; }
sql() { mariadb --no-defaults -S "$D/db.sock" -e "$1"; }
# Slurm binds to the address that the host name resolves to, so each daemon gets a private UTS namespace.
on_loopback() { unshare --uts sh -c 'hostname localhost && exec "$@"' sh "$@"; }

install_absent() {
  local absent=() guard=/usr/sbin/policy-rc.d
  if ! command -v apt-get >/dev/null; then
    echo "This script installs Slurm with apt, so it needs Debian or Ubuntu." >&2
    exit 1
  fi
  for package in "${PACKAGES[@]}"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || absent+=("$package")
  done
  [ ${#absent[@]} != 0 ] || return 0
  # Debian would start each package's own server, some of them on every address.
  if [ ! -e $guard ]; then
    printf '#!/bin/sh\nexit 101\n' >$guard && chmod +x $guard
    trap "rm -f $guard" EXIT
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=300 -o 'Dpkg::Options::=--path-include=/usr/share/doc/mmseqs2/*' "${absent[@]}"
  for package in "${absent[@]}"; do
    case $package in
      openssh-server) service=ssh ;; mariadb-server) service=mariadb ;;
      slurmctld | slurmd | slurmdbd | munge) service=$package ;; *) continue ;;
    esac
    if [ -d /run/systemd/system ]; then systemctl disable --quiet "$service"; fi
  done
}

configure() {
  cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$P
SlurmdPort=$((P + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$D/munge.sock
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool
SlurmctldPidFile=$D/slurmctld.pid
SlurmdPidFile=$D/slurmd.pid
SlurmctldLogFile=$D/log/slurmctld.log
SlurmdLogFile=$D/log/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=4096
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=1
KillWait=5
# Small, so that the tests reach it.
MaxArraySize=5
# With no cgroups, memory limits are enforced by polling each job every second.
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=1
JobAcctGatherParams=OverMemoryKill
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=$((P + 2))
AccountingStoragePass=$D/munge.sock
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000
PartitionName=main Nodes=localhost Default=YES MaxTime=INFINITE State=UP
PartitionName=urgent Nodes=localhost PriorityTier=2 MaxTime=10 State=UP
CONF
  (umask 077 && cat >"$D/slurmdbd.conf") <<CONF
AuthType=auth/munge
AuthInfo=socket=$D/munge.sock
CommunicationParameters=NoInAddrAny
DbdHost=localhost
DbdPort=$((P + 2))
SlurmUser=root
PidFile=$D/slurmdbd.pid
LogFile=$D/log/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=$((P + 4))
StorageUser=slurm
StoragePass=$1
CONF
  cat >"$D/sshd_config" <<CONF
ListenAddress 127.0.0.1:$((P + 3))
HostKey $D/host_key
AuthorizedKeysFile $D/login/key.pub
PidFile $D/sshd.pid
AllowUsers $LOGIN
PermitRootLogin prohibit-password
PasswordAuthentication no
KbdInteractiveAuthentication no
StrictModes no
SetEnv SLURM_CONF=$SLURM_CONF HOME=$D/login
CONF
  cat >"$D/env" <<CONF
export SLURM_CONF=$SLURM_CONF
export SLURM_SSH_HOST=127.0.0.1
export SLURM_SSH_PORT=$((P + 3))
export SLURM_SSH_USER=$LOGIN
export SLURM_SSH_KEY=$D/login/key
export SLURM_SSH_KNOWN_HOSTS_FILE=$D/login/known_hosts
export SLURM_SSH_OPTS_EXTRA='-F /dev/null'
export DAGSTER_SLURM_SSH_CONTROL_DIR=$D/login/cm
CONF
}

up() {
  install_absent
  local all=1
  for daemon in munged mariadbd slurmdbd slurmctld slurmd sshd; do running $daemon || all=; done
  if [ -n "$all" ] && [ "$SLURM_CONF" -nt "$0" ] && node_is_up; then return; fi
  down
  mkdir -p "$D"/{state,spool,log,login} /run/sshd
  mkdir -m 700 "$D/login/cm"
  local password
  password=$(od -An -N12 -tx1 /dev/urandom | tr -d ' \n')
  configure "$password"

  (umask 077 && head -c 1024 /dev/urandom >"$D/munge.key")
  munged --force --key-file="$D/munge.key" --socket="$D/munge.sock" --pid-file="$D/munged.pid" \
    --log-file="$D/log/munged.log" --seed-file="$D/munge.seed"
  mariadb-install-db --no-defaults --user=root --datadir="$D/db" --skip-test-db >"$D/log/db.log" 2>&1
  setsid mariadbd --no-defaults --user=root --datadir="$D/db" --socket="$D/db.sock" \
    --bind-address=127.0.0.1 --port=$((P + 4)) --pid-file="$D/mariadbd.pid" \
    --innodb-flush-log-at-trx-commit=0 </dev/null >>"$D/log/db.log" 2>&1 &
  wait_for sql 'select 1'
  sql "create user slurm@'127.0.0.1' identified by '$password';
       grant all on slurm_acct_db.* to slurm@'127.0.0.1'"
  on_loopback slurmdbd
  wait_for sacctmgr -n list cluster
  on_loopback slurmctld -i
  on_loopback slurmd -N localhost

  ssh-keygen -q -t ed25519 -N '' -f "$D/host_key"
  ssh-keygen -q -t ed25519 -N '' -f "$D/login/key"
  echo "[127.0.0.1]:$((P + 3)) $(cat "$D/host_key.pub")" >"$D/login/known_hosts"
  chown -R "$LOGIN" "$D/login"
  "$(command -v sshd)" -f "$D/sshd_config" -E "$D/log/sshd.log"
  wait_for node_is_up
  echo "Slurm is up. To use it: source $D/env"
}

down() {
  [ -e "$D" ] || return 0
  if [ ! -O "$D" ] || [ -L "$D" ] || [ ! -d "$D/spool" ] || [ ! -d "$D/login" ]; then
    echo "$D was not created by this script. Set SLURM_TEST_DIR to a directory that does not exist." >&2
    exit 1
  fi
  if running slurmctld && running slurmd && running munged; then
    scancel --partition=main && wait_for no_jobs || true
  fi
  for socket in "$D"/login/cm/*; do
    [ ! -S "$socket" ] || ssh -F /dev/null -O exit -S "$socket" 127.0.0.1 2>/dev/null || true
  done
  for daemon in sshd slurmd slurmctld slurmdbd mariadbd munged; do
    if running $daemon; then
      pid=$(cat "$D/$daemon.pid")
      kill "$pid" && wait_for stopped "$pid"
    fi
  done
  rm -rf "$D"
}

case ${1:-up} in
  up) up ;;
  down) down ;;
  *) echo "Usage: $0 [up|down]" >&2 && exit 2 ;;
esac
