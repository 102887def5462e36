from datetime import datetime, timedelta

import pytest

from edgespec.credentials import certificate


@pytest.fixture
def backdate(monkeypatch):
    """Returns a function that makes new certificates look this many days old."""

    def set_age(days):
        class Earlier(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.now(tz) - timedelta(days=days)

        monkeypatch.setattr(certificate, "datetime", Earlier)

    return set_age
