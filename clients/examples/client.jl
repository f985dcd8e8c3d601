# The service from Julia, with its standard library alone:  julia client.jl [URL]
using Downloads, UUIDs

const URL = get(ARGS, 1, "http://127.0.0.1:8000")

# A matrix goes column by column: Julia's (features, batch) is the service's [batch, features].
json(x::Real) = string(x)
json(x::Float32) = string(Float64(x))
json(x::AbstractString) = repr(x)
json(x::AbstractVector) = "[" * join(map(json, x), ",") * "]"
json(x::AbstractMatrix) = json(collect(eachcol(x)))
json(x::NamedTuple) = "{" *
    join(("\"$key\":$(json(value))" for (key, value) in pairs(x)), ",") *
    "}"

"The numbers under `key` in a reply, flattened. Larger programs should use a JSON package."
function numbers(reply, key)
    text = match(Regex("\"$key\":([-+0-9.eE,\\[\\] ]+)"), reply)[1]
    return parse.(Float64, split(text, collect("[], "); keepempty = false))
end

"Send a request. Its key makes it safe to try again while the server is busy or restarting."
function call(method, path, body = nothing)
    headers = ["Content-Type" => "application/json", "Idempotency-Key" => string(uuid4())]
    token = get(ENV, "HOTLOOP_TOKEN", "")
    isempty(token) || push!(headers, "Authorization" => "Bearer $token")
    for pause in (1, 2, 4, 8, nothing)
        input = isnothing(body) ? nothing : IOBuffer(json(body))
        output = IOBuffer()
        response = request(URL * path; method, headers, input, output, throw = false)
        reply = String(take!(output))
        status = response isa Response ? response.status : 503
        status < 300 && return reply
        if isnothing(pause) || status ∉ (429, 503)
            error("$method $path failed: $(isempty(reply) ? response.message : reply)")
        end
        sleep(pause)
    end
end

# A loss and its gradients. Ids count from 0 over HTTP.
tables = (center = [1 0; 0 1], context = [0 4; 2 0])
pair = (center_ids = [0], context_ids = [0], labels = [1])
reply = call("POST", "/v1/embedding/grad", merge(tables, pair))
println("loss = ", numbers(reply, "loss"))
println("d_center = ", numbers(reply, "d_center"))

# A model on the server, and 20 steps of three pairs in one request.
model = "/v1/models/julia-example"
call("PUT", model, (kind = "embedding", vocab = 5, dim = 2, optimizer = "adam"))
steps = map(
    x -> repeat(x, 1, 20),
    (center_ids = [0, 1, 2], context_ids = [3, 4, 0], labels = [1, 0, 1]),
)
println("losses = ", numbers(call("POST", "$model/train", steps), "loss"))
call("DELETE", model)
