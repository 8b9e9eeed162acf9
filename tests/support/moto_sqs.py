"""This is moto's server, fit for a busy queue: `python moto_sqs.py -H HOST -p PORT`.

As it comes, it can lose a message that is sent while another is deleted, and a call takes 50 ms
with 250 messages waiting. So it gets a lock, and is spared work that it repeats on every call.
"""

import logging
import time
from functools import cache

from moto import server
from moto.moto_server.werkzeug_app import DomainDispatcherApplication
from moto.sqs import models


def is_retained(backend, queue_name, message):
    """moto's own counts the whole queue three times, on its way to this one setting."""
    kept_s = int(backend.get_queue(queue_name).message_retention_period)
    return message.sent_timestamp / 1000 + kept_s > time.time()


def locked(method):
    """Hold the queue's own lock, which a long poll lets go of while it waits."""

    def call(backend, queue_name, *arguments, **keywords):
        with backend.get_queue(queue_name)._messages_lock:
            return method(backend, queue_name, *arguments, **keywords)

    return call


if __name__ == "__main__":
    for name in ("receive_message", "delete_message"):
        setattr(models.SQSBackend, name, locked(getattr(models.SQSBackend, name)))
    models.SQSBackend.is_message_valid_based_on_retention_period = is_retained
    models.unix_time_millis = lambda: time.time() * 1000
    models.camelcase_to_underscores = cache(models.camelcase_to_underscores)
    dispatcher = DomainDispatcherApplication
    dispatcher.get_backend_for_host = cache(dispatcher.get_backend_for_host)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server.main()
