"""`qbench info`."""

from __future__ import annotations

import time

from qbench._terminal import printable


def info() -> None:
    """Describe this machine, and what qbench will use on it."""
    import qbench
    from qbench._backends.cpu.preferences import preferences
    from qbench._measure import machine
    from qbench._memory import available_memory
    from qbench_kernels.cache import cache_dir
    from qbench_kernels.codegen import isa
    from qbench_kernels.cpu import configs
    from qbench_kernels.cpu.trust import trusted_isa

    found = machine.describe()
    caches = dict.fromkeys(
        f"L{c.level} {c.size >> 10:,} KiB" for c in machine.caches() if c.type != "Instruction"
    )
    probed = preferences(trusted_isa())
    if probed.probed_at:
        day = time.strftime("%Y-%m-%d", time.localtime(probed.probed_at))
        probe = f"probed on {day}" + (f"; provisional, since {probed.doubt}" if probed.doubt else "")
    else:
        probe = f"defaults, with no probe, since {probed.doubt}"
    facts = {
        "CPU": f"{found['cpu']} ({found['microarchitecture']})",
        "Cores": f"{found['physical_cores'] or 'unknown'} physical, {found['usable_cpus']} logical in reach",
        "Threads": qbench.get_num_threads(),
        "Instruction set": found["instruction_set"],
        "Available sets": ", ".join(each.name for each in isa.available()),
        "Kernel settings": printable(probe),
        **{
            f"  {work}": probed.chosen.get(work) or f"{configs.choices(trusted_isa(), work)[0]} (default)"
            for work in configs.Work
        },
        "Caches": ", ".join(caches) or "unknown",
        "Memory": f"{found['memory_bytes'] / 1e9:.1f} GB, {available_memory() / 1e9:.1f} GB free",
        "GPU": ", ".join(machine.gpus()) or "none",
        "System": found["system"],
        "BLAS": ", ".join(found["blas"]) or "unknown",
        "Cache folder": cache_dir(),
        **found["versions"],
    }
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:{width}}  {value}")


COMMANDS = (info,)
GROUP = "Kernels"
