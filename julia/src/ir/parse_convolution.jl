# Reading `stablehlo.convolution`, whose arrays may have their axes in any order.

"""
The column-major axes of a convolution's array, from its `labels` in the text: three of space,
innermost first, then those named `first` and `second`. Missing ones are further axes of size 1.
"""
function labelled_axes(labels::String, first::String, second::String)::Vector{Int}
    names = reverse!(String[strip(label) for label in split(labels, ",")])
    space = Int[findfirst(==(string(i)), names) for i in (length(names) - 3):-1:0]
    return Int[space; (length(names) + 1):5; indexin([first, second], names)]
end

function parse_convolution(s::Statement)::Node
    labels = captured(r"dim_numbers = \[(.*?)\]x\[(.*?)\]->\[(.*?)\]", s.text)
    rank = length(s.dims) - 2
    rank <= 3 || throw(unreadable(s.text))
    function setting(name::String, default::Int)::Vector{Int}
        found = match(Regex("$name = \\[([^a-su-z=]*|[a-z, ]*)\\](?:,|})"), s.text)
        text = found === nothing ? "" : replace(found[1], "true" => "1", "false" => "0")
        numbers = integers(text)[1:(name == "pad" ? 2 : 1):end]
        return Int[reverse!(numbers); fill(default, 3 - length(numbers))]
    end
    groups(kind::String) = parse(Int, captured(Regex("$(kind)_group_count = (\\d+)"), s.text)[1])
    x = permute(s.args[1], labelled_axes(labels[1], "f", "b"))
    w = permute(s.args[2], labelled_axes(labels[2], "i", "o"))
    features, batches = groups("feature"), groups("batch")
    if batches > 1
        x = reshape_to(x, Int[at_rank(x.dims, 4); size(x, 5) ÷ batches; batches])
        x = permute(x, [1, 2, 3, 4, 6, 5])
    else
        x = reshape_to(x, Int[at_rank(x.dims, 3); size(x, 4) ÷ features; features; size(x, 5)])
    end
    w = reshape_to(w, Int[at_rank(w.dims, 4); size(w, 5) ÷ size(x, 5); size(x, 5)])
    for axis in findall(==(1), setting("reverse", 0))
        w = slice(w, axis, size(w, axis) - 1, size(w, axis), -1)
    end
    order = labelled_axes(labels[3], "f", "b")
    dims = at_rank(s.dims, 5)[order]
    settings = [
        dims[1:3], setting("stride", 1), setting("rhs_dilate", 1), setting("pad", 0),
        setting("lhs_dilate", 1),
    ]
    y = convolution(x, w, Int[each[axis] for axis in 1:3 for each in settings])
    return permute(reshape_to(y, dims), invperm(order))
end
