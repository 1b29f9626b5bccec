"""Helpers for the console's browser tests: finding controls, and delaying the server's responses."""

import re

from playwright.sync_api import expect


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def expect_mark(scope, name):
    """Wait until the server has answered, and check that only the mark button `name` is pressed, or none for None."""
    expect(scope.locator(".marks[aria-busy=true]")).to_have_count(0)
    expect(scope.locator("[aria-pressed=true]")).to_have_text([name] if name else [])


class DelayedResponses:
    """Requests whose URL matches `pattern` reach the server, but the page gets no response until `release()`."""

    def __init__(self, page, pattern):
        self._page = page
        self._replies = []
        self._is_released = False
        page.route(re.compile(pattern), self._hold)

    def _hold(self, route):
        if self._is_released:
            route.fallback()
        else:
            self._replies.append((route, route.fetch()))

    def wait(self):
        """Wait until the server has answered one of the requests."""
        for _ in range(1000):
            if self._replies:
                return
            self._page.wait_for_timeout(20)
        raise AssertionError("no such request was made")

    def release(self):
        self._is_released = True
        while self._replies:
            route, response = self._replies.pop(0)
            route.fulfill(response=response)
