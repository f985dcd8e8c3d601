# Whether threads speed up a short step depends on how far apart the system has put them, and on
# what else is running. Both change from moment to moment. Results are the same either way, so a run
# goes the way that was faster when last timed, and now and then tries the other.

"Nanoseconds for which the way in use is timed, before its pace is compared."
const WATCH_NANOSECONDS = 2_000_000

"""
Likewise for a trial of the other way, and for the time before it, in which caches and threads
settle.
"""
const TRIAL_NANOSECONDS = 600_000
const SETTLE_NANOSECONDS = 200_000

"The longest step, on one thread, for which both ways are tried."
const SHORT_NANOSECONDS = 2_000_000
is_short(nanoseconds::Float64)::Bool = nanoseconds < SHORT_NANOSECONDS

"The share of the time that may be lost to trials."
const TRIAL_SHARE = 0.005

"Chooses between all lanes and one thread. Its times are nanoseconds within runs."
Base.@kwdef mutable struct Pacer
    "Whether the next steps are for one thread alone."
    alone::Bool = false
    "`:watching` the chosen way, `:settling` into the other or `:trying` it."
    phase::Symbol = :watching
    spent::Int = 0
    steps::Int = 0
    "The time for a step when last measured: the chosen way's, and the other's."
    pace::Float64 = Inf
    rival::Float64 = 0
    """
    The chosen way's latest measurement. Its `pace` is the better of two, since one may be a hiccup.
    """
    latest::Float64 = Inf
    "The time since the last trial."
    since::Int = 0
end

"How much longer the present phase lasts."
function time_left(p::Pacer)::Int
    p.phase === :watching && return WATCH_NANOSECONDS - p.spent
    return (p.phase === :trying ? TRIAL_NANOSECONDS : SETTLE_NANOSECONDS) - p.spent
end

"A trial is due once the chosen way has fallen behind, and otherwise the sooner the less it loses."
function trial_is_due(p::Pacer)::Bool
    p.pace >= p.rival && return p.since >= 2WATCH_NANOSECONDS
    slowness = 1 - p.pace / p.rival
    # Settling and the trial each take a step at least.
    settling = max(SETTLE_NANOSECONDS, p.pace)
    loss = (settling + max(TRIAL_NANOSECONDS, p.pace)) * slowness + settling / 2
    return p.since * TRIAL_SHARE >= loss
end

"Take note that `steps` steps took `nanoseconds`, the way that `p.alone` named."
function note!(p::Pacer, steps::Int, nanoseconds::Int)::Nothing
    p.steps, p.spent = p.steps + steps, p.spent + nanoseconds
    time_left(p) <= 0 && p.steps > 0 || return nothing
    pace = p.spent / p.steps
    if p.phase === :watching
        p.pace, p.latest, p.since = min(pace, p.latest), pace, p.since + p.spent
        trial_is_due(p) && ((p.alone, p.phase) = (!p.alone, :settling))
    elseif p.phase === :settling
        p.phase = :trying
    else
        pace < p.pace || (p.alone = !p.alone)
        (p.pace, p.rival), p.phase, p.since = minmax(pace, p.pace), :watching, 0
        p.latest = p.pace
    end
    p.steps = p.spent = 0
    return nothing
end
