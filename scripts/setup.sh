# shellcheck shell=bash
# Sourced by the other scripts. Defines `run_uv` and `install_packages`, which creates and fills .venv.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/.venv/bin

# run_uv ARGUMENTS...: run uv in the checkout. Installs it into .uv unless the one on PATH is recent enough.
run_uv() (
    cd "$root" || exit
    for uv in .uv/bin/uv uv; do
        # This fails if uv is missing or older than `required-version` in pyproject.toml.
        if "$uv" cache dir &>/dev/null; then exec "$uv" "$@"; fi
    done
    echo "Installing uv into .uv" >&2
    # A pyenv shim refuses to start in a directory whose .python-version is not installed.
    (cd / && python3 -m venv --clear "$root/.uv") && .uv/bin/pip install --quiet uv && exec .uv/bin/uv "$@"
)

# install_packages ARGUMENTS...: `uv pip install` them into .venv, at the versions in requirements.lock.
# Skipped until the arguments or the project's dependencies change, so later runs need no network.
install_packages() {
    local python_version backend=pypi checksum
    python_version=$(<"$root/.python-version")
    if ! grep -qs "^version_info = $python_version" "$root/.venv/pyvenv.cfg" || [ ! -x "$bin/python" ]; then
        echo "Creating .venv with Python $python_version" >&2
        run_uv venv --quiet --clear --python "$python_version" .venv
    fi

    checksum=$(echo "$*" | cat - "$root/pyproject.toml" "$root/requirements.lock" | cksum | tr ' ' -)
    if [ -e "$root/.venv/installed-$checksum" ]; then return; fi

    # PyPI's torch for Linux does not import without gigabytes of CUDA libraries. PyTorch's CPU build does.
    if [ "$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then backend=cpu; fi
    backend=${TORCH_BACKEND:-$backend}

    local install=(run_uv pip install --python .venv --constraints requirements.lock "$@")
    if [ "$backend" = pypi ]; then
        "${install[@]}"
    elif [ -n "${TORCH_BACKEND:-}" ]; then
        "${install[@]}" --torch-backend "$backend"
    elif ! "${install[@]}" --torch-backend cpu; then
        echo "PyTorch's CPU build is unavailable. Installing PyPI's build, with 3 GB of CUDA libraries." >&2
        "${install[@]}"
    fi
    touch "$root/.venv/installed-$checksum"
}
