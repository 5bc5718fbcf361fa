"""The hubs that models and data sets can be fetched from."""

from typing import Literal

HubName = Literal["huggingface", "modelscope"]
