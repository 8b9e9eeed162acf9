#!/bin/sh
# Installs DeepSpeed into .tools/, if it is not there yet. It stays out of .venv, where Accelerate
# and Transformers would spend seconds importing it in every test.
set -eu

prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools/deepspeed"

if [ -e "$prefix/installed" ]; then
    exit 0
fi
echo "Installing DeepSpeed into $prefix"
rm -rf "$prefix" # What an interrupted install left.
# Its other dependencies are in .venv.
DS_BUILD_OPS=0 python3 -m pip install --quiet --no-deps --target "$prefix" \
    'deepspeed==0.20.4' einops hjson msgpack py-cpuinfo
touch "$prefix/installed"
