"""The route /admin/cluster, which tells the operator whether the cluster is well."""

from fastapi import Request
from starlette.responses import Response

from lorafleet.cluster.http.middleware.auth import admit_operator
from lorafleet.cluster.http.middleware.body_reader import read_query
from lorafleet.cluster.http.middleware.json_reply import json_reply
from lorafleet.cluster.http.spec.cluster_responses import Cluster
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.monitoring.cluster_view import ClusterView
from lorafleet.cluster.params.fields import Body

routes = Routes("Operating")


@routes.add("GET /admin/cluster", "admin", {200: Cluster})
@takes(query=Body)
async def show_cluster(request: Request) -> Response:
    """Show the cluster.

    Its pipelines, Redis, the store, barred versions and recent refusals, and in words what is
    wrong. It answers 200 whatever is broken. A server that has no keys shows it to anyone.
    """
    admit_operator(request)
    read_query(request, Body)
    view: ClusterView = request.app.state.cluster_view
    return await json_reply(await view.read())
