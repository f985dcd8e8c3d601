using HotLoop: cache_folder, run_enzyme

entries() = readdir(joinpath(cache_folder(), "derivatives"); join = true)

"A gradient that is compiled anew. Outside `compile` it would find its last plan, and no file."
new_gradient(f, x) = compiled(y -> gradient(f, y), x)
cube_slope() = new_gradient(x -> sum(x.^3), [1.0, 2.0])

@testset "a child that fails becomes an error" begin
    @test_throws "crashed with signal 9" run_enzyme(["module"], `sh -c 'kill -KILL $$'`)
    @test_throws r"could not differentiate.*the reason"s run_enzyme(
        ["module"],
        `sh -c 'echo the reason >&2; exit 1'`,
    )
    @test_throws "could not be run" run_enzyme(["module"], `$(tempname())`)
    @test_throws HotLoopError run_enzyme(["an answer is missing"], `true`)
    @test_throws HotLoopError run_enzyme(["enzyme.autodiff came back as it was"], `cat`)
    @test_throws HotLoopError run_enzyme(["more than a pipe holds "^100_000], `false`)
    @test_throws "could not differentiate" run_enzyme(["not a module"])
end

@testset "a derivative is cached once, and a damaged one is replaced" begin
    with_empty_cache() do
        @test cube_slope() == [3, 12]
        path = only(entries())
        good, inode = read(path, String), stat(path).inode
        @test new_gradient(x -> sum(x.^3), [3.0, 4.0]) == [27, 48]
        @test stat(only(entries())).inode == inode

        new_gradient(x -> sum(x.^2), [1.0, 2.0])
        other = read(only(setdiff(entries(), [path])))
        for damaged in (
                "",
                good[1:(end ÷ 2)],
                replace(good, "multiply" => "add"),
                [0xff, 0x00],
                other,
            )
            write(path, damaged)
            @test cube_slope() == [3, 12]
            @test read(path, String) == good
        end
    end
end

@testset "a full cache drops the derivatives that were used longest ago" begin
    with_empty_cache() do
        cube_slope()
        used = only(entries())
        # These take no disk, but count by their length.
        older, newer, foreign = joinpath.(dirname(used), ["a.mlir", "b.mlir", "notes.txt"])
        for (path, year) in ((used, 2001), (foreign, 2002), (older, 2003), (newer, 2004))
            path == used || open(io -> truncate(io, HotLoop.CACHE_BYTES * 2 ÷ 3), path, "w")
            run(`touch -t $(year)01010000 $path`)
        end
        cube_slope()
        @test new_gradient(x -> sum(x.^2), [1.0, 2.0]) == [2, 4]
        @test isfile.([used, older, newer, foreign]) == [true, false, true, true]
        @test length(entries()) == 4
    end
end

@testset "a cache that can't be written only costs time" begin
    with_empty_cache() do
        touch(joinpath(cache_folder(), "derivatives"))
        @test cube_slope() == [3, 12]
    end
end

@testset "processes fill one cache together" begin
    with_empty_cache() do
        command = julia_command("using HotLoop; print(gradient(sum, [1.0, 2.0]))")
        children = [open(command) for _ in 1:3]
        @test [read(child, String) for child in children] == fill("[1.0, 1.0]", 3)
        @test length(entries()) == 1
    end
end
