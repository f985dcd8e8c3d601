# A replay buffer is a ring with one column per transition: `obs`, `action`, `next_obs`, the reward
# and a link. The link is -1 if the episode terminated there, 0 if it was cut short or its next
# transition has not come yet, and otherwise the number of columns to that next transition.

"`mod1(column + ahead, capacity)` without a division, for `ahead < capacity`."
function ring_column(column, ahead, capacity::Int)
    return ifelse(column + ahead > capacity, column + ahead - capacity, column + ahead)
end

"""
    replay_batch(buffer, columns, obs_dim, γ; n_steps = 1, scale_obs, scale_reward)

The batch for [`sac_update`](@ref) that starts at the given `columns`. Each return follows its
episode for up to `n_steps` transitions. The two functions that scale are `identity` by
default.

```julia
buffer = [1.0 2.0; 0.5 0.5; 2.0 3.0; 10.0 20.0; 1.0 -1.0]  # obs, action, next_obs, reward, link
replay_batch(buffer, [1], 1, 0.5; n_steps = 2).reward[1] == 10 + 0.5 * 20  # true
```
"""
function replay_batch(
    buffer,
    columns,
    obs_dim::Int,
    γ;
    n_steps::Int = 1,
    scale_obs = identity,
    scale_reward = identity,
)
    width, capacity = size(buffer)
    reward_of(rows) = scale_reward(rows[(width - 1):(width - 1), :])
    link_of(rows) = rows[width:width, :]

    first = last = buffer[:, columns]
    reward, discount = reward_of(first), like(buffer, γ)
    for _ in 2:n_steps
        goes_on = link_of(last) .> 0
        columns = ring_column.(columns, vec(trunc.(Int64, goes_on .* link_of(last))), capacity)
        last = buffer[:, columns]
        reward = reward .+ goes_on .* (discount .* reward_of(last))
        discount = ifelse.(goes_on, discount .* like(buffer, γ), discount)
    end
    return (;
        obs = scale_obs(first[1:obs_dim, :]),
        action = first[(obs_dim + 1):(width - 2 - obs_dim), :],
        reward,
        next_obs = scale_obs(last[(width - 1 - obs_dim):(width - 2), :]),
        discount = (link_of(last) .>= 0) .* discount,
        weight = like(buffer, 1 / length(columns)),
    )
end
