"""Post-training quantization: selecting the nodes to quantize, and their quantization parameters."""
