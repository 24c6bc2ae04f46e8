#!/usr/bin/env bash
# Unpacks Debian's Python for aarch64 into a folder, with the wheels that opkiln needs, for qemu-user to run.
# It needs apt, and changes nothing outside that folder.
set -euo pipefail
root=$(realpath -m "$1")
mkdir -p "$root"/apt/{lists/partial,cache/archives/partial}
touch "$root/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State::Lists=$root/apt/lists"
  -o "Dir::State::status=$root/apt/status" -o "Dir::Cache=$root/apt/cache" -o Debug::NoLocking=true)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends -y python3 libstdc++6
for package in "$root"/apt/cache/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

version=$(readlink "$root/usr/bin/python3")
python -m pip install -q --upgrade --target "$root/wheels" --only-binary :all: --python-version "${version#python}" \
  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy ml_dtypes
