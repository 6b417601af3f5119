"""Typed settings from defaults, presets, TOML and flags."""
