"Test-only stand-in: every preference has its default, but PythonCall is told not to load CondaPkg."
module Preferences

macro load_preference(name, default = nothing)
    return :($(esc(name)) == "exe" && $(esc(default)) == "@CondaPkg" ? "" : $(esc(default)))
end

end
