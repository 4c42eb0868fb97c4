# Sourced by the other scripts: installs what is missing, and builds.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
jobs=$(getconf _NPROCESSORS_ONLN)

# Installs those of the Debian packages that are missing. Other systems are left to CMake, which fetches
# the libraries that it cannot find.
install_packages() {
  command -v apt-get >/dev/null || return 0
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# cuDNN's attention is reached through its frontend, a set of headers that NVIDIA ships in a Python wheel.
fetch_cudnn_frontend() {
  local folder=$root/build/cudnn-frontend
  [[ ! -d $folder ]] && has_nvcc || return 0
  install_packages python3-pip
  python3 -m pip install --quiet --no-deps --target "$folder" nvidia-cudnn-frontend==1.18.0 >&2 ||
    echo "The cuDNN frontend could not be fetched, so attention and convolution will run without cuDNN" >&2
}

# For the bridge's tests. PyPI's PyTorch for Linux brings gigabytes of CUDA; conda-forge has one for the CPU.
fetch_pytorch() {
  local folder=$root/build/torch
  [[ -z ${DTPLAN_TORCH_PYTHON:-} ]] && command -v micromamba >/dev/null || return 0
  [[ -x $folder/bin/python ]] || micromamba create --quiet --yes --prefix "$folder" --channel conda-forge \
    python=3.12 pip 'pytorch=2.13.*=cpu_mkl*' 'transformers=5' >&2 || {
    rm -rf "$folder"
    echo "PyTorch could not be installed; the bridge's tests will skip" >&2
    return 0
  }
  "$folder/bin/python" -m pip install --quiet --no-deps --root-user-action ignore \
    accelerate==1.16.0 peft==0.22.0 psutil==7.2.2 >&2 ||
    echo "accelerate and PEFT could not be installed; the tests of Trainer and LoRA will skip" >&2
  [[ -d $root/build/trainers/megatron ]] || "$folder/bin/python" -m pip install --quiet --no-deps --root-user-action ignore \
    --target "$root/build/trainers" torchtitan==0.2.2 megatron-core==0.21.0 tyro==1.0.17 docstring_parser==0.18.0 \
    typeguard==4.8.0 einops==0.8.2 >&2 ||
    echo "torchtitan and Megatron could not be installed; the tests of their settings will skip" >&2
}

fetch_jax() {
  local folder=$root/build/jax
  [[ -z ${DTPLAN_JAX_PYTHON:-} && ! -x $folder/bin/python ]] || return 0
  python3 -m venv "$folder" && "$folder/bin/python" -m pip install --quiet jax==0.10.2 flax==0.12.8 optax==0.2.9 \
    flatbuffers safetensors >&2 || {
    rm -rf "$folder"
    echo "JAX could not be installed; its tests will skip" >&2
  }
}

has_nvcc() { command -v nvcc >/dev/null || [[ -x ${CUDA_HOME:-/usr/local/cuda}/bin/nvcc ]]; }

install_libraries() {
  install_packages g++ cmake ninja-build libcli11-dev nlohmann-json3-dev libspdlog-dev libfmt-dev libsimdjson-dev \
    rapidjson-dev libtomlplusplus-dev zlib1g-dev libminizip-dev libmimalloc-dev libopenblas-dev catch2 libvalijson-dev
}

# build PRESET TARGET. It writes only to stderr, and says nothing if there is nothing to do.
build() {
  install_libraries
  [[ $2 == dtplan ]] || fetch_cudnn_frontend
  local configure=(cmake --preset "$1" --log-level WARNING)
  # A folder that was configured by hand keeps its generator.
  local generator
  generator=$(sed -n 's/^CMAKE_GENERATOR:INTERNAL=//p' "$root/build/CMakeCache.txt" 2>/dev/null || true)
  [[ -z $generator ]] || configure+=(-G "$generator")
  (cd "$root" && "${configure[@]}" >/dev/null && cmake --build --preset "$1" --target "$2" -j "$jobs") |
    { grep --line-buffered -v -e 'no work to do' -e 'Re-checking globbed' || true; } >&2
}

# build_hardened FOLDER FUZZ: builds tests/hardening in build/FOLDER.
build_hardened() {
  install_libraries
  install_packages clang libclang-rt-dev
  cmake -S "$root/tests/hardening" -B "$root/build/$1" -G Ninja --log-level WARNING "-DDTPLAN_FUZZ=$2" \
    -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ >/dev/null
  cmake --build "$root/build/$1" -j "$jobs" >&2
}
