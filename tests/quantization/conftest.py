from tools.conftest import cli  # noqa: F401
