"""Fills the store of a quantised export: scales, and with GPTQ the codes as well."""
