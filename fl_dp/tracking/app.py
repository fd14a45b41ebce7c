"""MLflow's server with a first page that opens on the runs. It is an `mlflow.app` plugin."""

import json
import os
from pathlib import Path
from typing import Any

LANDING = "FL_DP_LANDING"  # in the server's environment: the page that its bare address opens

# Left alone, the UI opens on its pages for language models, beside a chat panel, and loads 100
# runs at a time. What a user has chosen in this browser stays.
_SCRIPT = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
if (!location.hash) history.replaceState(null, "", %s);
const plainFetch = fetch;
fetch = (url, options) => {
  if (String(url).endsWith("/runs/search") && typeof options?.body === "string") {
    const body = options.body.replace(/"max_results":100\\b/, '"max_results":1000');
    options = {...options, body};
  }
  return plainFetch(url, options);
};
</script>"""


def create() -> Any:
    """Return MLflow's web app, with a script added to its first page."""
    from fastapi.responses import HTMLResponse
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app

    page = (Path(str(pages.static_folder)) / "index.html").read_text(encoding="utf-8")
    script = _SCRIPT % json.dumps(os.environ.get(LANDING, "#/"))
    app.add_route("/", lambda _: HTMLResponse(page.replace("<head>", f"<head>{script}", 1)))
    app.router.routes.insert(0, app.router.routes.pop())  # before the one that takes every path
    return app
