# Sourced by the launchers, with $root set to the checkout. Messages go to standard error.

python="$root/.venv/bin/python"

give_up() {
    echo "error: $*" >&2
    exit 2
}

is_recent_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

# Makes .venv if there is none. One that exists is never replaced: it may hold the user's own packages.
ensure_venv() {
    [ -x "$python" ] && [ -x "$root/.venv/bin/pip" ] && return
    for candidate in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11 python; do
        is_recent_python "$candidate" || continue
        echo "Creating $root/.venv" >&2
        "$candidate" -m venv "$root/.venv" >&2 && [ -x "$python" ] && return
        give_up "cannot create $root/.venv; delete what is there, and on Debian or Ubuntu install python3-venv"
    done
    give_up "lstmc needs Python 3.11 or later; install it, or set PYTHON to its path"
}

pip_install() {
    ensure_venv
    "$python" -m pip install --quiet --disable-pip-version-check "$@" >&2 ||
        give_up "pip could not install $*; mend the cause above and run this again"
}

# Installs the checkout with the given extras, unless that was done for this folder and this pyproject.toml.
ensure_installed() {
    stamp="$root/.venv/installed${1:+-$1}"
    wanted=$(echo "$root" && cat "$root/pyproject.toml")
    [ -x "$python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    echo "Installing lstmc and its dependencies into $root/.venv" >&2
    (cd "$root" && pip_install --editable ".${1:+[$1]}") || exit
    printf '%s\n' "$wanted" | tee "$root/.venv/installed" >"$stamp"
}

# PyTorch comes first and by its exact version, so that no other package chooses a build for it.
ensure_peers() {
    pip_install torch==2.13.0
    pip_install ai-edge-litert matplotlib onnxruntime openvino
    "$python" -m pip uninstall --quiet --yes openvino-telemetry 2>/dev/null
}
