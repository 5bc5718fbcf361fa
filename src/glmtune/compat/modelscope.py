"""The private names of ModelScope's client."""

from typing import Any


def set_user_agent(api: Any, agent: str) -> None:
    """Replace a `HubApi`'s User-Agent, which holds a lasting id and describes the machine. Options only add to it."""
    api.legacy._user_agent = api.downloader._user_agent = agent
