"Test-only stand-in: enough to define PythonCall's `@py` and `@pyexec`, but not to use them."
module MacroTools

isexpr(x, heads...) = x isa Expr && (isempty(heads) || x.head in heads)

macro capture(_...)
    return :(error("the stand-in for MacroTools matches no patterns"))
end

end
