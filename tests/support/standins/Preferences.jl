"Test-only stand-in. Like the real package, it reads the preferences on Julia's load path."
module Preferences

function lookup(uuid, name, default)
    # This makes Julia compile the calling package again when the preference changes.
    ccall(:jl_generating_output, Cint, ()) == 0 || Base.record_compiletime_preference(uuid, name)
    return get(Base.get_preferences(uuid), name, default)
end

macro load_preference(name, default = nothing)
    uuid = Base.PkgId(__module__).uuid
    uuid === nothing && throw(ArgumentError("$__module__ is not part of a package"))
    return :(lookup($uuid, $(esc(name)), $(esc(default))))
end

end
