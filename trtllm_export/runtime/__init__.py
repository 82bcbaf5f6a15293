"""Running models in torch, for `verify`, `generate` and calibration. No other package imports torch to compute."""
