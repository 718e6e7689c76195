# shellcheck shell=bash
# Sourced by the scripts that boot a guest: it unpacks QEMU, a kernel and BusyBox, and defines `boot`.

guest=$(realpath -m "${CARGO_TARGET_DIR:-target}/guest")
tools=$guest/tools

if [ ! -e "$tools/complete" ]; then
    rm -rf "$tools" && mkdir -p "$tools"
    kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')
    missing=$(apt-get install --simulate --no-install-recommends qemu-system-x86 | awk '/^Inst/ { print $2 }')
    # shellcheck disable=SC2086
    (cd "$tools" && apt-get download -qq "$kernel" busybox-static qemu-system-{x86,common,data} seabios $missing)
    for package in "$tools"/*.deb; do dpkg -x "$package" "$tools" && rm "$package"; done
    touch "$tools/complete"
fi
busybox=$(find "$tools" -type f -path '*/bin/busybox')

# boot ROOT KERNEL_ARGUMENTS [QEMU_ARGUMENTS...] runs that directory from memory, and fails unless it says it passed.
# With `norandmaps`, QEMU need not translate a program again each time that it is started.
boot() {
    (cd "$1" && find . | "$busybox" cpio -o -H newc -R 0:0 >"$guest/initrd" 2>/dev/null)
    LD_LIBRARY_PATH=$tools/usr/lib/x86_64-linux-gnu:$tools/lib/x86_64-linux-gnu \
        QEMU_MODULE_DIR=$tools/usr/lib/x86_64-linux-gnu/qemu \
        timeout 1800 "$tools/usr/bin/qemu-system-x86_64" -L "$tools/usr/share/qemu" -L "$tools/usr/share/seabios" \
        -accel tcg -cpu max -smp 2 -m 4096 -nodefaults -nic none -display none -serial stdio -no-reboot \
        -kernel "$tools"/boot/vmlinuz-* -initrd "$guest/initrd" \
        -append "console=ttyS0 loglevel=1 panic=-1 mitigations=off norandmaps $2" "${@:3}" </dev/null | tee "$guest/log"
    grep -q '^guest: passed' "$guest/log"
}
