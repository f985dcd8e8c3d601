# The gradient service. From the top of a clone (docs/guides/deploy.md has the rest):
#
#     docker build -f docker/Dockerfile --target cpu|cuda|reactant -t hotloop .

# Enzyme's wheel loads only in Python 3.11. Reactant needs the OpenSSL 3.5 of Debian 13.
ARG PYTHON_IMAGE=python:3.11-slim-trixie
ARG JULIA_IMAGE=julia:1.12-trixie
ARG REACTANT_DEVICE=cuda


FROM ${PYTHON_IMAGE} AS wheel
COPY . /source
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source


# The Python package, and how every image runs.
FROM ${PYTHON_IMAGE} AS service
# Debian keeps only the latest version of a package, so a pinned one would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp hotloop \
    && install --directory --owner hotloop --group hotloop /state
# Only --model needs torch, and only to record steps, so its build for the CPU is enough.
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX=
# The version is pinned in TORCH.
# hadolint ignore=DL3013
RUN if [ -n "${TORCH}" ]; then \
        python -m pip install --no-cache-dir ${TORCH_INDEX:+"--index-url=${TORCH_INDEX}"} "${TORCH}"; \
    fi
COPY --from=wheel /wheel /opt/wheel
RUN python -m pip install --no-cache-dir "$(echo /opt/wheel/*.whl)[serve]"

# Julia compiles for each of these processors (any x86-64, AVX2, AVX-512), and picks one at start.
ARG JULIA_CPU_TARGET="generic;haswell,-rdrnd,clone_all;x86-64-v4,-rdrnd,base(1)"
ARG HOTLOOP_HOST=juliacall
ENV JULIA_CPU_TARGET=${JULIA_CPU_TARGET} \
    HOTLOOP_HOST=${HOTLOOP_HOST} \
    HOTLOOP_CACHE=/opt/hotloop

# Mount your own code here. It is where --model and --loss look.
WORKDIR /app
EXPOSE 8000
VOLUME /state
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-I", "-S", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
# As process 1, Python would ignore a SIGTERM that came before the server listens for it. The server
# ends by that signal once its requests are done, which is a clean stop.
ENTRYPOINT ["tini", "-e", "143", "--", "hotloop"]
CMD ["serve", "--host", "0.0.0.0", "--state-dir", "/state"]


FROM service AS reactant-for-cpu
ENV REACTANT_GPU=none


# Reactant brings its own CUDA, except for three libraries that it opens by name.
FROM service AS reactant-for-cuda
RUN python -m pip install --no-cache-dir \
    "nvidia-cuda-cupti==13.1.*" "nvidia-cuda-nvrtc==13.1.*" "nvidia-nvjitlink==13.1.*" \
    && ln --symbolic libcupti.so.13 /usr/local/lib/python3.11/site-packages/nvidia/cu13/lib/libcupti.so
ENV REACTANT_GPU=cuda \
    REACTANT_GPU_VERSION=13.1 \
    LD_LIBRARY_PATH=/usr/local/lib/python3.11/site-packages/nvidia/cu13/lib \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility


# Enzyme.jl's libraries are built against the LLVM of the official Julia.
FROM ${JULIA_IMAGE} AS julia


# hadolint ignore=DL3006
FROM reactant-for-${REACTANT_DEVICE} AS reactant
COPY --from=julia /usr/local/julia /opt/julia
ENV PYTHON_JULIACALL_EXE=/opt/julia/bin/julia \
    PYTHON_JULIACALL_PROJECT=/opt/reactant/project \
    JULIA_DEPOT_PATH=/opt/reactant/depot:
ARG JULIA_PKG_SERVER
COPY docker/reactant.jl /opt/reactant/
RUN /opt/julia/bin/julia --startup-file=no --project=/opt/reactant/project /opt/reactant/reactant.jl \
        "$(python -c 'import importlib.metadata as m; print(m.version("juliacall"))')" \
        /usr/local/lib/python3.11/site-packages/hotloop/_julia/Project.toml \
    && hotloop doctor \
    && python -c "import hotloop; hotloop.embedding_grad([[0.0]], [[0.0]], [0], [0], [1], backend='reactant', device='cpu')" \
    && chmod -R a+rX /opt/hotloop /opt/reactant
ARG REACTANT_DEVICE
# Reactant makes scratch folders in the first depot as it loads.
ENV JULIA_DEPOT_PATH=/tmp/julia:/opt/reactant/depot: \
    HOTLOOP_BACKEND=reactant \
    HOTLOOP_DEVICE=${REACTANT_DEVICE}
USER 10001:10001


# Julia, Enzyme, juliacall's environment and the compiled package.
FROM service AS toolchain
ARG JULIA_PKG_SERVER
RUN hotloop doctor && chmod -R a+rX /opt/hotloop
USER 10001:10001
# This user can't write to the cache, so the build fails here if a start would need to.
# hadolint ignore=DL3059
RUN hotloop doctor
# The service has no use for PythonCall.jl, and starts sooner without it.
ENV HOTLOOP_HOST=libjulia


# CUDA comes in JAX's wheels, and the driver from the host.
FROM toolchain AS cuda
USER 0
RUN python -m pip install --no-cache-dir "$(echo /opt/wheel/*.whl)[cuda]"
ENV HOTLOOP_BACKEND=xla \
    HOTLOOP_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001


FROM toolchain AS cpu
