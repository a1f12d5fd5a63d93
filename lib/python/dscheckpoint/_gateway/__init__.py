"""gs:// and az://, through obstore in a process of its own.

That process answers the S3 requests of the C++ library, so every service gets the same commit
protocol, no thread of the library needs the GIL, and a fork never meets obstore's threads.
"""

import importlib.util
import os
import shlex
import sys


def is_available() -> bool:
    return bool(sys.executable) and importlib.util.find_spec("obstore") is not None


def command() -> bytes:
    path = [os.path.abspath(each) for each in sys.path if isinstance(each, str) and each]
    path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    code = f"import sys; sys.path[:] = {path!a}; import {__name__}.daemon as d; d.main()"
    return os.fsencode(shlex.join([sys.executable, "-c", code]))
