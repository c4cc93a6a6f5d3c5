from support.project import project  # noqa: F401
from support.server import running_server, server  # noqa: F401
