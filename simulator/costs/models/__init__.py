"""What the cost model needs to know about a model, from presets, modules and configs."""
