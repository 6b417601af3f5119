"""The only code of ours that a sandbox can see. It imports nothing from the rest of the package."""
