"""Running Python under bubblewrap."""


def require_sandbox() -> None:
    raise NotImplementedError
