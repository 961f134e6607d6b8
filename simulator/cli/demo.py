"""The demo's schemes, each with its best setting from `detonation study --trials 30 --seeds 5`."""

DEMO_SCHEMES = {
    s: (s, 0.004)
    for s in [
        "full:wire=bf16",
        "demo:topk=128,wire=bf16",
        "random:wire=bf16",
        "striding:wire=bf16",
        "powersgd:rank=1",
        "diloco:period=16,wire=bf16",
        "desloc:period=24,wire=bf16",
        "nosync",
    ]
}
