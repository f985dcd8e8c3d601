# Work stealing. Cores differ in speed from moment to moment, and estimates are off. So a long call
# is cut in pieces: its own thread takes them from the front, and an idle thread from the back.

"Estimated nanoseconds below which a piece is not worth moving its data to another core."
const PIECE_COST = 9_000

const MOST_PIECES = 32

function piece_count(part::Part)::Int
    (; kernel, setup) = part.instruction
    # A kernel that costs much to start, such as a scatter, would pay that for every piece.
    least = kernel isa TiledProduct ? PIECE_COST : max(PIECE_COST, 10setup)
    worth = floor(Int, min(part.cost / least, MOST_PIECES))
    worth < 3 && return 1
    return clamp(most_pieces(kernel, part.from, part.to), 1, worth)
end

"A piece's number, in an object so that dispatch boxes nothing."
mutable struct Piece
    const number::Int
end

const PIECES = Piece[Piece(number) for number in 0:(MOST_PIECES - 1)]

@noinline function perform_piece(kernel::Kernel, call::KernelCall, frame::Frame, piece::Piece)
    execute_piece(kernel, frame, call.from, call.to, piece.number, call.pieces)
    return nothing
end

"Run one unclaimed piece of a lane's call, if there is one. `unclaimed` is `first + 256 * stop`."
function take_piece!(lane::Lane, frame::Frame, from_front::Bool)::Bool
    while true
        unclaimed = @atomic :monotonic lane.unclaimed
        stop, first = divrem(unclaimed, 256)
        first < stop || return false
        rest = from_front ? unclaimed + 1 : unclaimed - 256
        (@atomicreplace lane.unclaimed unclaimed => rest).success || continue
        # The lane stays at this call and this step until the piece is finished.
        call = lane.shared::KernelCall
        from_front || ((frame.step, frame.bases) = (lane.frame.step, lane.frame.bases))
        frame.continues, frame.shared = frame.shared == lane.serial, lane.serial
        perform_piece(
            Base.inferencebarrier(call.kernel),
            call,
            frame,
            PIECES[from_front ? first + 1 : stop],
        )
        @atomic lane.unfinished -= 1
        return true
    end
end

@noinline function perform_shared(call::KernelCall, lane::Lane)::Nothing
    lane.shared, lane.serial = call, lane.serial + MAX_THREADS
    @atomic :monotonic lane.unfinished = call.pieces
    @atomic :release lane.unclaimed = 256call.pieces
    while take_piece!(lane, lane.frame, true) end
    since = time_ns()
    while (@atomic :acquire lane.unfinished) > 0
        idle(time_ns() - since)
    end
    return nothing
end

"Let the thread of lane `index` run a piece of another lane's call."
function help!(work::Workspace, index::Int)::Bool
    for (other, lane) in enumerate(work.lanes)
        other != index && take_piece!(lane, work.helpers[index], false) && return true
    end
    return false
end
