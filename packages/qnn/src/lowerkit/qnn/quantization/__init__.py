"""The configuration of Qualcomm's PT2E quantizer."""
