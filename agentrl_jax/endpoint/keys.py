"""This module maps API keys to backends, and tracks the calls that are open under each key."""

import contextlib
import dataclasses
import hashlib
import ipaddress
import threading
from collections.abc import Iterator

from agentrl_jax.endpoint.backend import Backend, Call
from agentrl_jax.endpoint.errors import ApiError, bad_key


@dataclasses.dataclass(eq=False)
class Account:
  """An account is the backend of one key, with its open calls."""

  backend: Backend
  is_public: bool  # It needs no key.
  calls: set[Call] = dataclasses.field(default_factory=set)
  revoked: ApiError | None = None


class Keys:
  """This table is safe to use from any thread.

  It looks a key up by its hash, so the time of a comparison reveals nothing about the key.
  """

  def __init__(self) -> None:
    self._accounts: dict[bytes, Account] = {}
    self._lock = threading.Lock()

  def add(self, key: str, backend: Backend) -> None:
    """This opens an account. That of the empty key takes every key that has none of its own."""
    with self._lock:
      self._accounts[_hash(key)] = Account(backend, is_public=not key)

  def find(self, key: str) -> Account:
    """This returns a key's account, or raises `ApiError`."""
    if account := self._accounts.get(_hash(key)) or self._accounts.get(_hash("")):
      return account
    raise bad_key()

  @contextlib.contextmanager
  def opened(self, account: Account, call: Call) -> Iterator[None]:
    """This counts a call as open, and on exit cancels it if it has no answer yet."""
    with self._lock:
      if account.revoked:
        raise account.revoked
      account.calls.add(call)
    try:
      yield
    finally:
      with self._lock:
        account.calls.remove(call)
      call.future.cancel()

  def revoke(self, key: str, error: ApiError) -> None:
    """This closes a key's account, if it has one, and fails its open calls with the error."""
    self._close(_hash(key), error)

  def revoke_all(self, error: ApiError) -> None:
    """This closes every account."""
    for hashed in list(self._accounts):
      self._close(hashed, error)

  def _close(self, hashed: bytes, error: ApiError) -> None:
    with self._lock:
      if not (account := self._accounts.pop(hashed, None)):
        return
      account.revoked, calls = error, list(account.calls)
    for call in calls:  # A backend's callbacks run here, so the lock must be free.
      call.fail(error)


def is_loopback(host: str) -> bool:
  """This says whether a host name or an address can only be reached from this machine."""
  try:
    return ipaddress.ip_address(host).is_loopback
  except ValueError:
    return host == "localhost"


def _hash(key: str) -> bytes:
  return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
