"""botocore's chain of credentials, as a credential_process: so no thread of the library needs
the interpreter. This file is that program too."""

import importlib.util
import json
import os
import shlex
import subprocess
import sys


def command() -> bytes:
    """Empty if botocore is not installed."""
    if not sys.executable or importlib.util.find_spec("botocore") is None:
        return b""
    # As a script it would see the modules beside it, such as torch.py, in place of the real ones.
    code = f"import runpy; runpy.run_path({__file__!a}, run_name='__main__')"
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return os.fsencode(join([sys.executable, "-c", code]))


def _main() -> None:
    found = importlib.import_module("botocore.session").get_session().get_credentials()
    if found is None:
        sys.exit("dscheckpoint: botocore found no AWS credentials")
    keys, expiry = found.get_frozen_credentials(), getattr(found, "_expiry_time", None)
    fields = {
        "Version": 1,
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "SessionToken": keys.token,
        "Expiration": expiry and expiry.isoformat(),
    }
    print(json.dumps(fields))


if __name__ == "__main__":
    _main()
