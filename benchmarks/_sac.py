"""The SAC workloads: whole updates, with the sampling of batches and noise."""

from functools import partial

from benchmarks import _inductor, _sac_hotloop, _sac_jax, _sac_torch
from benchmarks._measure import Workload
from benchmarks._sac_problem import Problem
from benchmarks._setup import Setup


def workload(setup: Setup, **sizes: int) -> Workload:
    """Contenders with the same weights and buffer. They answer with their first few metrics."""
    problem, few = Problem.random(**sizes), sizes["steps"] // 5
    contenders = {
        name: _sac_hotloop.contender(problem, **where) for name, where in setup.backends().items()
    }
    if setup.native:
        flops = partial(_sac_torch.flops, problem)
        contenders["hotloop"] = contenders["hotloop"]._replace(flops=flops)
    if setup.native and "torch" in setup.peers:
        contenders["hotloop.fuse on the torch code"] = _sac_torch.fused_contender(problem)
    for name, where in {} if setup.native else setup.backends().items():
        fused = _sac_torch.fused_contender(problem, **where)
        contenders[name.replace("hotloop", "hotloop.fuse on the torch code,")] = fused
    for suffix, options in setup.jax_forms().items():
        contenders[f"JAX{suffix}"] = _sac_jax.contender(problem, False, options)
        contenders[f"JAX, critics under vmap{suffix}"] = _sac_jax.contender(problem, True, options)
    for name, form in setup.torch_forms().items():
        contenders[name] = _sac_torch.contender(problem, few, setup.device, form)
    if setup.native and "inductor" in setup.peers:
        contenders |= _inductor.at_each_thread_count(partial(_inductor.soft_actor_critic, problem))
    if setup.native and setup.peers & {"sb3", "sbx"}:
        from benchmarks import _sac_libraries

        if "sb3" in setup.peers:
            contenders["Stable-Baselines3"] = _sac_libraries.sb3_contender(problem, few)
        if "sbx" in setup.peers:
            contenders["SBX"] = _sac_libraries.sbx_contender(problem)
    return contenders
