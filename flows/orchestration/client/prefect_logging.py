"""Prefect's logging configuration, applied without changing the host application's loggers."""

import logging
from logging.config import DictConfigurator
from typing import Any

from prefect.logging import configuration
from prefect.settings import get_current_settings


def configure_prefect_loggers() -> None:
    """Do what Prefect's `setup_logging` does, for the `prefect` loggers only."""
    settings = get_current_settings().logging
    path = settings.config_path
    if path is None or not path.exists():
        path = configuration.DEFAULT_LOGGING_SETTINGS_PATH
    config = configuration.load_logging_config(path)
    configurator: Any = DictConfigurator(config)
    for kind in ("formatter", "filter", "handler"):
        section = configurator.config.get(f"{kind}s", {})
        for name in section:
            section[name] = getattr(configurator, f"configure_{kind}")(section[name])
    for name, logger_config in configurator.config.get("loggers", {}).items():
        if name.partition(".")[0] == "prefect":
            configurator.configure_logger(name, logger_config)
    for name in config.get("root", {}).get("handlers", ()):
        root_handler = configurator.config["handlers"][name]
        logging.getLogger("prefect").addHandler(_FallbackHandler(root_handler))
    for name in settings.extra_loggers or ():
        for handler in logging.getLogger("prefect.extra").handlers:
            logging.getLogger(name).addHandler(handler)
    configuration.PROCESS_LOGGING_CONFIG.update(config)


class _FallbackHandler(logging.Handler):
    """Forwards records to `handler` only while the root logger has no handlers."""

    def __init__(self, handler: logging.Handler) -> None:
        super().__init__(handler.level)
        self._handler = handler

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            self._handler.handle(record)
