"""`reknit exec`: run a command behind a gateway of its own."""

import asyncio
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Final, NamedTuple

from reknit.config.gateway import ProviderSettings, address_mistake
from reknit.config.model import Config
from reknit.formats.providers import provider_at
from reknit.gateway.errors import GatewayError, Refusal
from reknit.gateway.headers import Credentials, Headers
from reknit.gateway.proxy import Proxy, ProxyOptions
from reknit.gateway.routes import Route
from reknit.gateway.server import listen, run_loop, serving
from reknit.gateway.services import connect_to_supervisor
from reknit.guard import options
from reknit.guard.limits.budgets import Budget, Limit, Tally
from reknit.guard.state import GuardState
from reknit.protocol.gateway import KEY_HEADERS, PRIVATE_PREFIX
from reknit.protocol.tokens import find_token

# By provider: its usual address, and the variables in which its clients look for another.
_USUAL: Final = {
    "openai": ("https://api.openai.com/v1", ("OPENAI_BASE_URL", "OPENAI_API_BASE")),
    "anthropic": ("https://api.anthropic.com", ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE")),
    "gemini": ("https://generativelanguage.googleapis.com", ("GOOGLE_GEMINI_BASE_URL",)),
    "groq": ("https://api.groq.com", ("GROQ_BASE_URL",)),
}
_FIRST_PARTY_KEY: Final = re.compile(r"sk-(proj|svcacct|admin|ant)-|sk-\w+T3BlbkFJ")  # OpenAI's or Anthropic's
_PASSED_ON: Final = ("SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_THE_KEYBOARD: Final = ("SIGINT", "SIGQUIT")


class CommandOutcome(NamedTuple):
    """How a command ended, and what it spent."""

    status: int  # as a shell gives it: 128 and the number of a signal that ended it
    calls: int
    tokens: int
    usd: float
    unpriced_calls: int
    refused_calls: int  # by a budget
    last_refusal: str  # why


def run_command(command: Sequence[str], config: Config, service: str, budget_usd: float | None) -> CommandOutcome:
    """Run a command to its end. Raises GatewayError, or OSError if the command cannot be started."""
    token = PRIVATE_PREFIX + secrets.token_urlsafe(24)
    shared = None
    if budget_usd is not None:
        shared = Limit(Budget(usd=budget_usd), Tally(), "the command", time.monotonic())
    config = config.model_copy(update={"providers": _providers(config, service)})
    credentials = Credentials(lambda given: False, lambda: [token])
    private = ProxyOptions(connect=_connect_if_known, shared=shared, private_token=token, check=_check_key)
    proxy = Proxy(config, credentials, private)
    status = run_loop(_run(command, proxy, f"{token}/{service}"))
    spent = proxy.spending
    return CommandOutcome(
        status=status if status >= 0 else 128 - status,
        calls=spent.calls[service],
        tokens=spent.tokens[service],
        usd=spent.usd.get(service, 0.0),
        unpriced_calls=spent.unpriced[service],
        refused_calls=proxy.metrics.refusals["budget"],
        last_refusal=proxy.metrics.last_refusals.get("budget", ""),
    )


def _providers(config: Config, service: str) -> dict[str, ProviderSettings]:
    """Where the command's clients would have gone without the gateway, and the service's backups."""
    backups = {backup[0] for backup in config.gateway_for(service).failover.values() if not isinstance(backup, str)}
    providers = {name: config.providers[name] for name in backups if name is not None}
    for variable, name in _provider_names().items():
        address = _address_in(variable) or _inferred_address(variable)
        if not address:
            continue
        if why := address_mistake(address):
            raise GatewayError(f"{variable}: {why}.")
        if name in backups:
            raise GatewayError(f"{variable} is set, and reknit.yaml has a backup named {name}. Rename that provider.")
        providers[name] = ProviderSettings(url=address)
    for name, (usual, _) in _USUAL.items():
        providers.setdefault(name, config.providers.get(name) or ProviderSettings(url=usual))
    return providers


def _provider_names() -> dict[str, str]:
    """The provider for each variable. Two that hold different addresses stay apart, since each has its own key."""
    names = {}
    for name, (_, variables) in _USUAL.items():
        first = next(filter(None, map(_address_in, variables)), "")
        for variable in variables:
            names[variable] = name if _address_in(variable) == first else variable.lower()
    return names


def _inferred_address(variable: str) -> str:
    """For a variable that is not set, the address in its library's other one, which many clients would read next."""
    for _, variables in _USUAL.values():
        if variable in variables and not _address_in(variable):
            return next(filter(None, map(_address_in, variables)), "")
    return ""


def _check_key(route: Route, headers: Headers) -> None:
    """A client that reads only the variable which is not set would have gone to the usual address, with its key."""
    variable = route.provider.name.upper()
    if not _inferred_address(variable) or provider_at(route.provider.url) in _USUAL:
        return
    meant = os.environ.get(f"{variable.partition('_')[0]}_API_KEY", "").strip()  # for the address that is set
    keys = [headers[name].rpartition(" ")[2] for name in KEY_HEADERS if name in headers]
    if any(key != meant and _FIRST_PARTY_KEY.match(key) for key in keys):
        why = f"this key may not be meant for {route.provider.origin}; set {variable} to the address that it is for"
        raise Refusal(400, "unknown_address", why)


def _address_in(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _connect_if_known(guard: GuardState, service: str, environment: str | None) -> None:
    """Report to a supervisor only if this user has a token for one."""
    if find_token("agent", options.supervisor_url()) is not None:
        connect_to_supervisor(guard, service, environment)


async def _run(command: Sequence[str], proxy: Proxy, prefix: str) -> int:
    listener = listen("127.0.0.1", 0)
    base = f"http://127.0.0.1:{listener.getsockname()[1]}/{prefix}"
    async with serving(proxy, listener):
        child: subprocess.Popen[bytes]
        # First, or an early signal would leave the command running. The loop calls them only once `child` is set.
        for name in () if sys.platform == "win32" else _PASSED_ON:
            number = signal.Signals[name]
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the command is to inherit
                asyncio.get_running_loop().add_signal_handler(number, lambda one: _pass_on(child, one), name)
        child = subprocess.Popen(command, env=_environment(base), close_fds=False)  # ours are not inherited anyway
        return await asyncio.to_thread(child.wait)


def _environment(base: str) -> dict[str, str]:
    variables = {variable: f"{base}/{name}" for variable, name in _provider_names().items()}
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):  # a proxy cannot reach the gateway
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        direct = direct if direct == "*" else ",".join(filter(None, (direct, "127.0.0.1")))
        variables |= {"no_proxy": direct, "NO_PROXY": direct}
    return {**os.environ, **variables}


def _pass_on(child: "subprocess.Popen[bytes]", name: str) -> None:
    """A terminal sends its own signals to the command as well, and many commands quit at a second one."""
    if not (name in _FROM_THE_KEYBOARD and _is_in_foreground()):
        child.send_signal(signal.Signals[name])


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
