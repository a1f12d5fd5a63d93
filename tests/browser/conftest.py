from cli.conftest import cli, work  # noqa: F401
