"""MLflow's server with a first page that opens on the runs. It is an `mlflow.app` plugin."""

import json
import os
from pathlib import Path
from typing import Any

# In the server's environment: the page that its bare address opens, and the prepared views as JSON.
LANDING = "FL_DP_LANDING"
VIEWS = "FL_DP_VIEWS"

# Left alone, the UI opens on its pages for language models, beside a chat panel, and loads 100
# runs at a time. On the way back from a run it shows the view that the browser keeps, so that one
# starts as the prepared view. What a user has chosen in this browser stays.
_SCRIPT = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
for (const [id, view] of Object.entries(%(views)s)) {
  const key = `MLflowLocalStorage-1.1-ExperimentPage-["${id}"]-ReactComponentState`;
  if ([undefined, localStorage[`fl_dp.view.${id}`]].includes(localStorage[key])) {
    localStorage[key] = localStorage[`fl_dp.view.${id}`] = view;
  }
}
if (!location.hash) history.replaceState(null, "", %(landing)s);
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
    landing = json.dumps(os.environ.get(LANDING, "#/"))
    views = os.environ.get(VIEWS, "{}").replace("<", "\\u003c")  # so that no text ends the script
    script = _SCRIPT % {"landing": landing, "views": views}
    app.add_route("/", lambda _: HTMLResponse(page.replace("<head>", f"<head>{script}", 1)))
    app.router.routes.insert(0, app.router.routes.pop())  # before the one that takes every path
    return app
