# Max pooling and its gradient. Each column of their arrays is one channel of one image.

"""
Finds the largest input in each window. A few columns are transposed into scratch, so that a vector
holds one pixel of each, and any windows take the same code. Its units are those `W` columns.
"""
struct WindowMaximum{T, W} <: Kernel
    values::Address
    positions::Address
    x::Address
    "The pixels of each window, as a column."
    windows::Matrix{Int32}
    pixels::Int
    columns::Int
end

function scratch_bytes(kernel::WindowMaximum{T, W})::Int where {T, W}
    return W * (sizeof(T) * round_up(kernel.pixels, W) + (sizeof(T) + 4) * size(kernel.windows, 2))
end

function execute(kernel::WindowMaximum{T, W}, frame::Frame, from::Int, to::Int) where {T, W}
    (; windows, pixels), (taps, outputs) = kernel, size(kernel.windows)
    turned = Ptr{T}(frame.scratch)
    maxima = ahead(turned, W * round_up(pixels, W))
    places = Ptr{Int32}(ahead(maxima, W * outputs))
    values, positions = locate(T, frame, kernel.values), locate(Int64, frame, kernel.positions)
    for first in (from * W):W:(to * W - 1)
        count, x = min(W, kernel.columns - first), locate(T, frame, kernel.x)
        pack(Val(W), turned, ahead(x, first * pixels), Strided(kernel.x, pixels, 1), count, pixels)
        @inbounds @rolled for output in 1:outputs
            place = Vec{W, Int32}(windows[1, output])
            best = load(Vec{W, T}, ahead(turned, W * windows[1, output]))
            @rolled for tap in 2:taps
                value = load(Vec{W, T}, ahead(turned, W * windows[tap, output]))
                wins = (best < value) | differs(value, value)
                best = select(wins, value, best)
                place = select(wins, Vec{W, Int32}(windows[tap, output]), place)
            end
            store(ahead(maxima, W * (output - 1)), best)
            store(ahead(places, W * (output - 1)), place)
        end
        for lane in 0:(count - 1)
            column = first + lane
            @rolled for output in 0:(outputs - 1)
                i, j = output * W + lane + 1, column * outputs + output + 1
                unsafe_store!(values, unsafe_load(maxima, i), j)
                unsafe_store!(positions, column * pixels + unsafe_load(places, i), j)
            end
        end
    end
    return nothing
end

function window_maximum_instruction(
    values::View,
    positions::View,
    x::View,
    windows::Matrix{Int32},
    width::Int,
)::Instruction
    lanes, pixels, columns = lanes_of(x.type, width), size(x, 1), size(x, 2)
    addresses = values.address, positions.address, x.address
    kernel = WindowMaximum{x.type, lanes}(addresses..., windows, pixels, columns)
    accesses = [reading(x, 2, lanes), writing(values, 2, lanes), writing(positions, 2, lanes)]
    cost = 0.2length(x) + 0.6length(values) + 0.6length(windows) * cld(columns, lanes)
    return Instruction(kernel, accesses, cld(columns, lanes), cost)
end

"""
Adds each column of `values` to zeros, at flat `positions` within that column. Its units are these.
"""
struct Unpool{T} <: Kernel
    result::Address
    positions::Address
    values::Address
    pixels::Int
    outputs::Int
end

function execute(kernel::Unpool{T}, frame::Frame, from::Int, to::Int) where {T}
    (; pixels, outputs), result = kernel, locate(T, frame, kernel.result)
    values, positions = locate(T, frame, kernel.values), locate(Int64, frame, kernel.positions)
    for column in from:(to - 1)
        clear!(ahead(result, column * pixels), pixels * sizeof(T))
        @rolled for i in (column * outputs + 1):((column + 1) * outputs)
            at = unsafe_load(positions, i)
            (at - column * pixels) % UInt < pixels % UInt || continue
            unsafe_store!(result, unsafe_load(result, at + 1) + unsafe_load(values, i), at + 1)
        end
    end
    return nothing
end

function unpool_instruction(result::View, positions::View, values::View)::Instruction
    addresses = result.address, positions.address, values.address
    kernel = Unpool{result.type}(addresses..., size(result, 1), size(values, 1))
    accesses = [reading(positions, 2), reading(values, 2), writing(result, 2)]
    return Instruction(kernel, accesses, size(result, 2), 0.1length(result) + 0.7length(values))
end
