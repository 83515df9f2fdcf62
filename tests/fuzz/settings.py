"""The targets and precisions on which generated programs are checked."""

CONFIGURATIONS = {
    "qnn": [("SM8650", "fp16"), ("SM8650", "8a8w"), ("SM8650", "16a8w")],
    "arm": [
        ("TOSA-1.0+FP", "fp32"),
        ("ethos-u55-128", "8a8w"),
        ("ethos-u85-256", "8a8w"),
        ("ethos-u55-128", "16a8w"),
        ("ethos-u85-256", "16a8w"),
    ],
    "cadence": [("generic", "fp32"), ("hifi", "8a8w")],
}
CADENCE_TARGETS = ["generic", "hifi", "fusion_g3", "vision"]
