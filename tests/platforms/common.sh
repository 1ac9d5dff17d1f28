# What the scripts for other platforms share. Each sets `platform`, and then reads this file.
# Nothing is installed on the host: all goes into build/platforms, which is safe to delete.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
home=$PWD/build/platforms/$platform
mkdir -p "$home"
unset PYTHONDONTWRITEBYTECODE  # Compiling each library for each new process is slow under emulation.

# require ADVICE TOOL...
require() {
    for tool in "${@:2}"; do
        if ! command -v "$tool" >/dev/null; then
            echo "make test-$platform needs $tool, which is not on the PATH. $1" >&2
            exit 1
        fi
    done
}

# once STEP [FILE]: run set_up_STEP, unless it has succeeded since FILE last changed.
once() {
    if [ ! "$home/did-$1" -nt "${2:-}" ]; then
        echo "Setting up in $home: $1"
        "set_up_$1"
        touch "$home/did-$1"
    fi
}

# unpack_debian ARCHITECTURE ROOT PACKAGE...: with whatever they need that the host lacks.
unpack_debian() {
    local apt=$home/apt status=/var/lib/dpkg/status
    rm -rf "$apt" "$2"
    mkdir -p "$apt/lists/partial" "$apt/archives/partial" "$2"
    [ "$1" = "$(dpkg --print-architecture)" ] || status=/dev/null
    local options=(
        -qq -o Dir::State::Lists="$apt/lists" -o Dir::State::status="$status" -o Dir::Cache="$apt"
        -o APT::Architecture="$1" -o APT::Architectures="$1" -o Debug::NoLocking=true
    )
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --reinstall --download-only --no-install-recommends "${@:3}"
    for package in "$apt"/archives/*.deb; do
        dpkg --extract "$package" "$2"
    done
    find "$2" -type l -lname '/*' | while read -r link; do
        ln -sfn "$2$(readlink "$link")" "$link"
    done
    rm -rf "$apt"
}

# install_wheels FOLDER PYTHON_VERSION ARGUMENT...: this checkout, its `test` extra and pip.
install_wheels() {
    "${PYTHON:-python3}" -m pip install --quiet --upgrade --only-binary :all: \
        --target "$1" --python-version "$2" "${@:3}" --editable '.[test]' pip
}

# The tests to run when the arguments name none, the most telling first.
broad_part=(
    tests/plugins/backends/numba tests/plugins/formats/tape_format tests/plugins/formats/runs
    tests/release tests/plugins/command_line tests/plugins/tools tests/plugins/formulas
    tests/core tests/plugins/layers
)
pytest=(-m pytest -o "testpaths=${broad_part[*]}" -o "cache_dir=build/platforms/$platform/pytest")

require "It runs on Debian and its relatives." apt-get dpkg
