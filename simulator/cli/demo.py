"""The demo's schemes, each with its best setting from `detonation study --trials 30 --seeds 5`."""

DEMO_SCHEMES = {
    "full:wire=bf16": ("full:update=adamw(betas=(0.56,0.9947)),wire=bf16", 0.00567),
    "demo:topk=128,wire=bf16": ("demo:topk=128,beta=0.99978,wire=bf16", 0.00437),
    "random:wire=bf16": ("random:beta=0.9983,wire=bf16", 0.0181),
    "striding:wire=bf16": ("striding:beta=0.84,alpha=0.1,wire=bf16", 0.013),
    "powersgd:rank=1": ("powersgd:rank=1,update=adamw(betas=(0.0,0.9999))", 0.00296),
    "diloco:period=16,wire=bf16": (
        "diloco:period=16,inner=adamw(betas=(0.2,0.9935)),"
        "outer=sgd(momentum=0.74,nesterov=true),outer_lr=0.721,wire=bf16",
        0.0018,
    ),
    "desloc:period=24,wire=bf16": (
        "desloc:period=24,inner=adopt(betas=(0.56,0.85)),wire=bf16",
        0.00266,
    ),
    "nosync": ("nosync:update=adamw(betas=(0.5,0.99977))", 0.00243),
}
