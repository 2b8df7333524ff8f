"""The error for mistakes that the user can fix."""


class InputError(ValueError):
  """A config, file or run directory cannot be used. The message names the cause and the fix."""
