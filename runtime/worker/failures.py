"""What a plugin's exceptions become."""

from inferd.ipc.errors import InferdError, InvalidInput, LimitExceeded, PluginError
from inferd.ipc.messages import MAX_TEXT, sendable
from inferd.runtime.shared.log import log
from inferd.sdk.plugin import Plugin


def failure_of(error: BaseException) -> InferdError:
    """What the caller is told. It holds no traceback, and so none of the plugin's arrays."""
    name = type(error).__name__
    if isinstance(error, InferdError):
        # Any other kind is about something that the plugin called, and not about this session.
        kind = next((k for k in (InvalidInput, LimitExceeded) if isinstance(error, k)), PluginError)
        failure: InferdError = kind(sendable(error), error.code)
        log.warning("a call failed: %s", failure)
    else:
        log.error("the plugin raised", exc_info=error)
        failure = PluginError(f"{name}: {sendable(error)}")
    failure.origin = name
    return failure


def check(plugin: Plugin) -> str | None:
    """Why the plugin cannot answer, if it cannot."""
    try:
        plugin.check()
    except Exception as error:
        return f"the plugin's check failed: {failure_of(error)}"[:MAX_TEXT]
    return None
