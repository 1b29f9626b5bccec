"""Finding things on the console's page, and a connection to it that is slow."""

import re

from playwright.sync_api import expect


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def expect_mark(scope, name):
    """That this is the one mark, or for None that there is none, once the server has answered."""
    expect(scope.locator(".marks[aria-busy=true]")).to_have_count(0)
    expect(scope.locator("[aria-pressed=true]")).to_have_text([name] if name else [])


class Held:
    """The replies to the requests that match stay on their way until they are released."""

    def __init__(self, page, pattern):
        self._page, self._replies, self._is_open = page, [], False
        page.route(re.compile(pattern), self._hold)

    def _hold(self, route):
        if self._is_open:
            route.fallback()
        else:
            self._replies.append((route, route.fetch()))

    def wait(self):
        """Until the server has answered one."""
        for _ in range(1000):
            if self._replies:
                return
            self._page.wait_for_timeout(20)
        raise AssertionError("no such request was made")

    def release(self):
        self._is_open = True
        while self._replies:
            route, response = self._replies.pop(0)
            route.fulfill(response=response)
