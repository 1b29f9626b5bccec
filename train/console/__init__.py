"""`roboshard console`: a web page for reviewing episodes, building versions from the review, and running training.

Start at `app.py`, which puts the server together, and `routes.py`, which lists its API. The page is plain JavaScript in
`static/`, and starts at `main.js`.
"""

from typing import Any

Json = dict[str, Any]  # a JSON object that is sent to the page
