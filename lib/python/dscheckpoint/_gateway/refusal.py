"""obstore's errors, as S3 would give them."""

import re

from obstore import exceptions

_STATUS_BY_TYPE = {
    FileNotFoundError: 404,
    exceptions.AlreadyExistsError: 412,
    exceptions.PreconditionError: 412,
    exceptions.PermissionDeniedError: 403,
    exceptions.UnauthenticatedError: 401,
    exceptions.InvalidPathError: 400,
    ValueError: 400,
}


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str = "") -> None:
        self.status, self.code, self.message = status, code, message


def refusal_of(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    words = str(error).partition("\n\nDebug source")[0]

    def found(pattern: str) -> str:
        match = re.search(pattern, words)
        return match[1] if match else ""

    # Without a status the service was not reached, which may pass.
    status = _STATUS_BY_TYPE.get(type(error)) or int(found(r"status code: (\d{3})") or 502)
    code = found(r"<Code>(\w+)</Code>")
    if code == "ContainerNotFound":
        code = "NoSuchBucket"
    # A URL's query may be a signature, and the rest of an error's body may repeat one.
    message = found(r"<Message>([^<]*)") or re.sub(r"\?\S+|<.*", "", words, flags=re.DOTALL)
    return Refusal(status, code or type(error).__name__, " ".join(message.split()))
