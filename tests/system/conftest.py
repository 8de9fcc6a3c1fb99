from tests.machines import machine  # noqa: F401
