"""Train one model on all the GPUs of one machine by elastic averaging SGD."""

from platoon_like.client import Client
from platoon_like.controller.api import Controller
from platoon_like.errors import Error
from platoon_like.launcher.api import launch
from platoon_like.worker.api import Worker

__all__ = ["Client", "Controller", "Error", "Worker", "launch"]
