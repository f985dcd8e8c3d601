# What the engine needs to know about this machine: its vector width, processor, cores and memory.

"The vector widths that kernels exist for, in Float32s: NEON or SSE, AVX2, and AVX-512."
const WIDTHS = (4, 8, 16)

function native_width()::Int
    @static if Sys.ARCH === :x86_64
        cpuid = Base.BinaryPlatforms.CPUID
        cpuid.test_cpu_feature(cpuid.JL_X86_avx512f) && return 16
        cpuid.test_cpu_feature(cpuid.JL_X86_avx2) && return 8
    end
    return 4
end

"What the choice of a kernel depends on, besides the vector width."
struct Processor
    first_cache_bytes::Int
    "Whether AVX-512 vectors load as fast as they multiply. On Intel's, loads have half that rate."
    loads_keep_pace::Bool
end

"A processor to plan for in place of this one, so that any machine can test every choice."
const ASSUMED_PROCESSOR = Ref{Union{Processor, Nothing}}(nothing)

const SC_LEVEL1_DCACHE_SIZE = 188

function processor()::Processor
    told = Sys.islinux() ? Int(ccall(:sysconf, Clong, (Cint,), SC_LEVEL1_DCACHE_SIZE)) : 0
    own = Processor(max(told, 32 * 1024), startswith(Sys.CPU_NAME, "znver"))
    return something(ASSUMED_PROCESSOR[], own)
end

const MAX_THREADS = 64

"The number of cores that a container's CPU quota allows."
function quota_cores(root::String = "/sys/fs/cgroup")::Int
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
        paths = String[joinpath(root, name) for name in names]
        all(isfile, paths) || continue
        words = split(join(String[read(path, String) for path in paths], " "))
        numbers = Int[something(tryparse(Int, word), -1) for word in words]
        length(numbers) == 2 && all(>(0), numbers) && return max(1, numbers[1] ÷ numbers[2])
    end
    return typemax(Int)
end

"`HOTLOOP_THREADS`, or else the cores that this process may use, up to 8."
function default_threads()::Int
    setting = get(ENV, "HOTLOOP_THREADS", "")
    if isempty(setting)
        return max(1, min(8, quota_cores(), Int(ccall(:jl_effective_threads, Cint, ()))))
    end
    count = something(tryparse(Int, setting), 0)
    1 <= count <= MAX_THREADS && return count
    throw(HotLoopError(
        "HOTLOOP_THREADS is $(repr(setting)), but it must be from 1 to $MAX_THREADS.",
    ))
end

"Julia's collector stops other threads by a signal, so without its handlers there can be only one."
threads_allowed()::Bool = Base.JLOptions().handle_signals == 1

"Memory that this process may use, in bytes."
memory_limit()::Int = Int(min(Sys.total_memory(), typemax(Int)))
