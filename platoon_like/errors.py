"""Errors that users read as one message, with no traceback."""

USE_HOST = 'set sync.center = "host"'  # the advice for whatever is wrong with a center on a GPU


class Error(Exception):
    """An error whose message says what happened and what to do.

    `exit_status` is the status that a command ends with because of it.
    """

    exit_status = 1
    fatal = True  # restarting a worker that raised this error would not help


class UsageError(Error):
    """The config or the command line is at fault."""

    exit_status = 2


class CommandError(Error):
    """A command that the user added to the controller has failed."""

    fatal = False
