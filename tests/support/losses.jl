# Losses for `hotloop serve --loss`.

ridge(w, x) = sum(abs2, x * w) + sum(abs2, w) / 2

picked(table, ids, scale) = scale * sum(abs2, table[ids, :])

first_few(w, n) = sum(abs2, w[1:n])

function fussy(w)
    length(w) == 2 || error("a secret")
    return sum(w)
end
