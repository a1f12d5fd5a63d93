from buckets.conftest import no_settings, server, servers, url, use  # noqa: F401
from python.conftest import cli, work  # noqa: F401
