# Runs before the service starts. With a read-only root, the store has a disk of its own, and the
# configuration is the one that the checks have brought.
if [ -e /dev/vdb ]; then
    # Without a commit every 5 s, a cut loses all that was not synced.
    mount -o commit=600 /dev/vdb /var/lib/inferd
    mount -o remount,commit=600 /srv
    mount --bind /srv/inferd.toml /etc/inferd/inferd.toml
fi
