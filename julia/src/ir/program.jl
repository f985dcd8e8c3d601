const ROLES = (:state, :data, :hyper, :output, :final)

"""
One array that a caller binds to a program. Its `role` is one of:

- `:state`: read by each step, and replaced by the step's `update`;
- `:data`: one array of size `dims` per step, laid end to end;
- `:hyper`: the same on every step, and never written;
- `:output`: written by each step, laid end to end;
- `:final`: written by the last step of a run.
"""
struct Port
    name::String
    role::Symbol
    dims::Shape
    "The input, or the value that is put out."
    node::Node
    "What a state holds after the step. For other roles it is `node`."
    update::Node
end

Port(name::String, role::Symbol, dims::Shape, node::Node) = Port(name, role, dims, node, node)

is_output(port::Port)::Bool = port.role === :output || port.role === :final
is_per_step(port::Port)::Bool = port.role === :data || port.role === :output

"A flag that must hold. If any fails, the step stores no state and the run ends."
struct Check
    flag::Node
    message::String
end

"One step of a loop, as data."
struct Program
    ports::Vector{Port}
    checks::Vector{Check}
end

"What a step must compute: each port's `update`, then each check's flag."
roots(program::Program)::Vector{Node} = Node[
    Node[port.update for port in program.ports]
    Node[check.flag for check in program.checks]
]

"The same program, computing `values` in place of its `roots`."
function with_roots(program::Program, values::Vector{Node})::Program
    ports = Port[
        Port(port.name, port.role, port.dims, is_output(port) ? value : port.node, value)
        for (port, value) in zip(program.ports, values)
    ]
    flags = values[(length(ports) + 1):end]
    checks = Check[Check(flag, old.message) for (old, flag) in zip(program.checks, flags)]
    changed = Program(ports, checks)
    verifies_passes() && verify(changed)
    return changed
end
