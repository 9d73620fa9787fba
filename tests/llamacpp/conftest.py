import pytest


@pytest.fixture(scope="session")
def wikitext(shared_data):
    return shared_data / "text" / "wikitext-2-test-head.txt"
